"""The lists of running, waiting and finished work, filtered and paged."""
