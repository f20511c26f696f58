"""The routes, in groups that `app` adds."""
