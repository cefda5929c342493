"""The time of every public function and command, each beside its fastest peer or its floor."""
