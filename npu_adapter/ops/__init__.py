"""The only callers of torch_npu's kernels. Each checks limits and has a plain-torch route."""
