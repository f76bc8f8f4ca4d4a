"""Reading URLs: a back end for each service."""
