"""Holds a backend to the contract: cases, their inputs, the criterion, and running them against the oracle."""
