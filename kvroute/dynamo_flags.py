"""The former home of `Address`, until its last two importers have moved."""

from kvroute_protocols.address import Address as Address
