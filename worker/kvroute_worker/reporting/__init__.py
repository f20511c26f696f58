"""What a worker tells routers and operators."""
