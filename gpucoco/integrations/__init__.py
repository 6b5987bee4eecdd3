"""One module for each training framework. Importing this package imports none of them."""
