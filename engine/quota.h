/* Memory quotas. A charge that does not fit first evicts the account's cache entries. A NULL
 * account accepts any charge. All functions are thread-safe. */
#ifndef ENGINE_QUOTA_H
#define ENGINE_QUOTA_H

#include <stdint.h>

/* Tracks memory use against a limit. Must outlive everything that is charged to it. */
struct quota_account {
    _Atomic int64_t used_bytes, limit_bytes;
};

/* Charges host memory from malloc or mmap to `account` and to the host's budget. Returns
 * false, and charges nothing, if either limit would be exceeded. */
[[nodiscard]] bool quota_charge(struct quota_account *account, int64_t bytes);

/* Charges like quota_charge, but may exceed both limits by `margin_bytes`. */
[[nodiscard]] bool quota_charge_with_margin(struct quota_account *account, int64_t bytes,
                                            int64_t margin_bytes);
void quota_refund(struct quota_account *account, int64_t bytes);

/* Charges only `account`, for memory from a device's allocator, which enforces its own
 * budget. */
[[nodiscard]] bool quota_charge_device_memory(struct quota_account *account, int64_t bytes);
void quota_refund_device_memory(struct quota_account *account, int64_t bytes);

/* Evicts cache entries of `account` until `bytes` more fit. Returns false if they do not. */
bool quota_ensure_capacity(struct quota_account *account, int64_t bytes);

#endif
