"""The sync plan: which box of which trainer tensor goes to which box of each rank's, and carrying it out."""
