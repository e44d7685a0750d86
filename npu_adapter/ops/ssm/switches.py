"""What the user has turned on. The patch of each name sets it."""

keep_scans = False
fla_convolution = False
fla_delta_rule = False
fla_l2norm = False
