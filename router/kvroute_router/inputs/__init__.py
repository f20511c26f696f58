"""The ways in which requests arrive. Each calls the HTTP application, so all behave alike."""
