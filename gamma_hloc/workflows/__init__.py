"""End-to-end workflows, which the commands call: match, reconstruct, localize, label and demo."""
