/* Busy polling with exponential backoff. Waking a thread costs as much as a tiny job, so both ends
 * of a local connection poll for the next message before they sleep. Each failure, caused by a long
 * job or a busy machine, doubles the number of waits that skip polling. */
#ifndef COMMON_SPIN_BACKOFF_H
#define COMMON_SPIN_BACKOFF_H

constexpr int SPIN_NS = 40000; /* duration of one busy poll */
constexpr int MAX_SPIN_BACKOFF = 512;

struct spin_backoff {
    int skip_count; /* waits that still skip polling */
    int backoff;    /* `skip_count` after the next failure */
};

/* Returns whether this wait should poll. Call it once for each wait. */
static inline bool spin_should_poll(struct spin_backoff *spin)
{
    if (spin->skip_count == 0)
        return true;
    spin->skip_count--;
    return false;
}

/* Reduces the backoff after a successful poll. Ignores `failed_attempts == 0`: the peer then ran on
 * this core before the first attempt, so polling did not help. */
static inline void spin_record_success(struct spin_backoff *spin, int failed_attempts)
{
    if (failed_attempts > 0 && spin->backoff > 0)
        spin->backoff--;
}

static inline void spin_record_failure(struct spin_backoff *spin)
{
    spin->skip_count = spin->backoff;
    if (spin->backoff < MAX_SPIN_BACKOFF)
        spin->backoff = spin->backoff * 2 + 1;
}

#endif
