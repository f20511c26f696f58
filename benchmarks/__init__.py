"""The programs behind the figures in the docs, in a folder for each thing that they measure.

Run one from the repository's root, as `python -m benchmarks.FOLDER.NAME`. The rigs that benchmarks and tests
share, such as NATS servers, deployments and stand-in engines, are in tests/support/.
"""
