"""What a machine or a service will bear: its capacity, rates, refusals and back-off."""
