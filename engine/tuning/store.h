/* Stores tuned choices in an SQLite file, with a copy in memory so that a lookup never waits for
 * the disk. All functions are thread-safe. */
#ifndef ENGINE_TUNING_STORE_H
#define ENGINE_TUNING_STORE_H

#include "engine/plan.h"

#define TUNING_STORE_FILE "tuning.sqlite"
/* Maximum number of choices. Beyond it, the least recently tuned one is evicted. */
constexpr int TUNING_STORE_CAPACITY = 10000;

struct tuning_store;

struct tuning_key {
    const char *device, *solvers, *problem;
};

/* Opens the store in `directory`. A corrupted or foreign file is renamed and replaced. If no file
 * is usable, or `directory` is NULL, the store is empty and rejects writes. `warning` describes
 * either event for the log, or has the code CONVD_OK. Returns NULL only if memory runs out. */
struct tuning_store *tuning_store_open(const char *directory, struct error *warning);
void tuning_store_close(struct tuning_store *store); /* accepts NULL */

/* Returns CONVD_UNSUPPORTED, with the cause in `error`, if the store has no file. */
enum convd_error tuning_store_check_open(const struct tuning_store *store, struct error *error);
bool tuning_store_is_empty(struct tuning_store *store);

/* Copies choice number `index` for the key's device and problem into `plan`, which holds
 * PLAN_NAME_SIZE bytes. The choice that was tuned with the key's solvers comes first, and then the
 * others, newest first. Returns false past the last. */
bool tuning_store_find(struct tuning_store *store, const struct tuning_key *key, int index,
                       char *plan);

/* Stores the plan name `plan` and its measured `time_ns` under `key`, and waits for the disk. */
enum convd_error tuning_store_put(struct tuning_store *store, const struct tuning_key *key,
                                  const char *plan, int64_t time_ns, struct error *error);

#endif
