"""What has NVIDIA Dynamo's shape: its Python entry points and its flags, mapped onto our settings."""
