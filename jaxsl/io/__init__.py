"""Read users' tables, and write and read the archives in which jaxsl saves its results."""
