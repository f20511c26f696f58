"""The ways in which requests arrive. Each ends in the Pipeline, so all behave alike."""
