"""ms-swift, verl, the bridges and torchft."""
