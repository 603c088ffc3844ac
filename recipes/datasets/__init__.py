"""Small real data sets that ship with the package. README.md beside them gives the credits."""
