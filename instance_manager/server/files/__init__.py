"""The file store, which holds uploads, kept files and logs."""
