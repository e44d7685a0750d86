"""One module for each kernel, named as its patch: its reference, its checks and its probes.

A reference shares no code with the operator. A probe calls torch_npu directly, because
npu_adapter.ops keeps exactly that input from the kernel. The worker imports every module here.
"""
