"""One loop, and the tasks that it runs."""
