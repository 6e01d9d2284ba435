"""Work that needs torch: a request for each kind of it, and the queue that runs them for the app."""
