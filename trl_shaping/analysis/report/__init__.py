"""One offline HTML page about several runs."""
