"""The web page, and the metrics. Imported only if a server is asked to serve them."""
