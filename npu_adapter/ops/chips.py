"""The families of chips, whose kernels differ in their limits, by torch_npu's ``SocVersion``."""

A2, A3, A5 = range(220, 240), range(250, 260), range(260, 280)
