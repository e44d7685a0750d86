/* The few CANN calls that must work for torch_npu to believe in its devices: bookkeeping and
 * memory. No kernel runs, and no data is sent. contract_cann.py adds the rest, which all fail. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 8, NOT_SUPPORTED = 5, NO_CONTEXT = 107002, INVALID_DEVICE = 107001 };

static __thread int current = -1;
static char contexts[DEVICES];

static int hand_out(void **handle) { return (*handle = malloc(1)) == NULL; }
static int allocate(void **memory, size_t size) { return posix_memalign(memory, 512, size); }
static int release(void *memory) { return free(memory), 0; }
static int copy(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }

const char *aclrtGetSocName(void) { return "Ascend910B1"; }
const char *aclGetRecentErrMsg(void) { return "CANN is only a stand-in here"; }

int drvGetDevNum(uint32_t *count) { return *count = DEVICES, 0; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = DEVICES, 0; }
int aclrtGetDevice(int *device) { return current < 0 ? NO_CONTEXT : (*device = current, 0); }
int aclrtSetDevice(int device) { return device < DEVICES ? (current = device, 0) : INVALID_DEVICE; }
int aclrtGetCurrentContext(void **context) {
  return current < 0 ? NO_CONTEXT : (*context = contexts + current, 0);
}
int aclrtSetCurrentContext(char *context) { return current = context - contexts, 0; }
int aclGetDeviceCapability(uint32_t device, int kind, int64_t *value) { return *value = 24, 0; }
int aclrtGetSysParamOpt(int option, int64_t *value) { return *value = 0, 0; }
int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
  return *available = *total = (size_t)64 << 30, 0;
}

int aclrtCreateStream(void **stream) { return hand_out(stream); }
int aclrtCreateStreamWithConfig(void **stream) { return hand_out(stream); }
int aclrtCreateEventWithFlag(void **event) { return hand_out(event); }
int aclrtCreateEventExWithFlag(void **event) { return hand_out(event); }
int aclrtQueryEventStatus(void *event, int *complete) { return *complete = 1, 0; }
int aclrtStreamQuery(void *stream, int *busy) { return *busy = 0, 0; }
int aclrtEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }

int aclrtMalloc(void **memory, size_t size) { return allocate(memory, size); }
int aclrtMallocAlign32(void **memory, size_t size) { return allocate(memory, size); }
int aclrtMallocHost(void **memory, size_t size) { return allocate(memory, size); }
int aclrtFree(void *memory) { return release(memory); }
int aclrtFreeHost(void *memory) { return release(memory); }
int aclrtMemcpy(void *to, size_t room, void *from, size_t size) { return copy(to, from, size); }
int aclrtMemcpyAsync(void *to, size_t room, void *from, size_t size) { return copy(to, from, size); }

uint32_t stand_in_wait_timeout;
int aclrtSetOpWaitTimeout(uint32_t seconds) { return stand_in_wait_timeout = seconds, 0; }

/* The first transfers that HCCL was given: whether it is a receive, the elements, and the peer. */
int64_t stand_in_transfers[4][3];
static int note(int receives, uint64_t count, uint32_t peer) {
  static int noted;
  if (noted < 4) memcpy(stand_in_transfers[noted++], (int64_t[]){receives, count, peer}, 24);
  return 0;
}

/* HCCL counts open group calls for each thread. */
static __thread int open_groups;
int HcclGroupStart(void) { return ++open_groups, 0; }
int HcclGroupEnd(void) { return open_groups ? (--open_groups, 0) : NOT_SUPPORTED; }

int HcclCommInitRootInfoConfig(uint32_t size, void *root, uint32_t rank, void *config, void **comm) {
  return hand_out(comm);
}
int HcclGetCommAsyncError(void *comm, int *error) { return *error = 0, 0; }
int HcclSend(void *data, uint64_t count, int type, uint32_t peer) { return note(0, count, peer); }
int HcclRecv(void *data, uint64_t count, int type, uint32_t peer) { return note(1, count, peer); }

struct transfer { int receives; void *data; uint64_t count; int type; uint32_t peer; };
int HcclBatchSendRecv(struct transfer *list, uint32_t length) {
  for (; length--; ++list) note(list->receives, list->count, list->peer);
  return 0;
}

#define SUCCEEDS(name) \
  int name(void) { return 0; }

SUCCEEDS(HcclCommDestroy)
SUCCEEDS(HcclGetRootInfo)
SUCCEEDS(HcclSetConfig)
SUCCEEDS(aclAppLog)
SUCCEEDS(aclFinalize)
SUCCEEDS(aclInit)
SUCCEEDS(aclSetCompileopt)
SUCCEEDS(aclrtCtxSetSysParamOpt)
SUCCEEDS(aclrtDestroyEvent)
SUCCEEDS(aclrtDestroyStream)
SUCCEEDS(aclrtDestroyStreamForce)
SUCCEEDS(aclrtRecordEvent)
SUCCEEDS(aclrtResetDevice)
SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtSetDeviceSatMode)
SUCCEEDS(aclrtSetOpExecuteTimeOut)
SUCCEEDS(aclrtSetStreamFailureMode)
SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtSetSysParamOpt)
SUCCEEDS(aclrtStreamWaitEvent)
SUCCEEDS(aclrtSynchronizeDevice)
SUCCEEDS(aclrtSynchronizeDeviceWithTimeout)
SUCCEEDS(aclrtSynchronizeEvent)
SUCCEEDS(aclrtSynchronizeStream)
SUCCEEDS(aclrtSynchronizeStreamWithTimeout)
