"""The limits that runs share: slots, rates, GPUs and cores."""
