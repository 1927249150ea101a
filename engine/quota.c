#include "engine/quota.h"

#include "engine/cache.h"
#include "engine/host_memory_pool.h"

bool quota_ensure_capacity(struct quota_account *account, int64_t bytes)
{
    if (bytes > account->limit_bytes)
        return false;
    for (int64_t excess_bytes;
         (excess_bytes = account->used_bytes + bytes - account->limit_bytes) > 0;)
        if (!cache_evict_for_account(account, excess_bytes))
            return false;
    return true;
}

static bool charge_account(struct quota_account *account, int64_t bytes, int64_t margin_bytes)
{
    int64_t used_bytes;
    do {
        used_bytes = account->used_bytes;
        if (!quota_ensure_capacity(account, bytes - margin_bytes))
            return false;
    } while (used_bytes + bytes - margin_bytes > account->limit_bytes ||
             !atomic_compare_exchange_weak(&account->used_bytes, &used_bytes, used_bytes + bytes));
    return true;
}

bool quota_charge_device_memory(struct quota_account *account, int64_t bytes)
{
    return !account || charge_account(account, bytes, 0);
}

void quota_refund_device_memory(struct quota_account *account, int64_t bytes)
{
    if (account)
        account->used_bytes -= bytes;
}

bool quota_charge_with_margin(struct quota_account *account, int64_t bytes, int64_t margin_bytes)
{
    if (!account)
        return true;
    if (!charge_account(account, bytes, margin_bytes))
        return false;
    if (host_budget_charge(bytes, margin_bytes))
        return true;
    account->used_bytes -= bytes;
    return false;
}

bool quota_charge(struct quota_account *account, int64_t bytes)
{
    return quota_charge_with_margin(account, bytes, 0);
}

void quota_refund(struct quota_account *account, int64_t bytes)
{
    if (!account)
        return;
    host_budget_refund(bytes);
    account->used_bytes -= bytes;
}
