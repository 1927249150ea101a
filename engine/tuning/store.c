#include "engine/tuning/store.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <search.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define STRINGIFY_TOKEN(number) #number
#define STRINGIFY(number) STRINGIFY_TOKEN(number)

#define APPLICATION_ID 1668183652 /* "cnvd" */
#define FORMAT_VERSION 1
static constexpr int BUSY_TIMEOUT_MS = 2000;
static constexpr int MAX_ROW_BYTES = 8192;

#define CREATE_TABLE_SQL                                                                           \
    "CREATE TABLE choices (id INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT NOT NULL, "           \
    "solvers TEXT NOT NULL, problem TEXT NOT NULL, plan TEXT NOT NULL, time_ns INTEGER NOT NULL, " \
    "UNIQUE (device, solvers, problem))"

struct choice {
    struct tuning_key key;
    struct choice *older; /* for the same device and problem, under other solvers */
    char plan[PLAN_NAME_SIZE];
    char key_text[];
};

struct tuning_store {
    pthread_mutex_t database_lock; /* held across disk writes; taken before `choices_lock` */
    sqlite3 *database;             /* NULL if it could not be opened */
    struct error open_error;       /* set if `database` is NULL */
    pthread_mutex_t choices_lock;
    void *choices; /* a tsearch tree of the newest choice for each device and problem */
};

/* Compares keys, or choices, which start with their key. Ignores `solvers`. */
static int compare_keys(const void *left, const void *right)
{
    const struct tuning_key *a = left, *b = right;
    int order = strcmp(a->problem, b->problem);
    return order != 0 ? order : strcmp(a->device, b->device);
}

static struct choice *choice_create(const struct tuning_key *key, const char *plan)
{
    size_t text_size = strlen(key->device) + strlen(key->solvers) + strlen(key->problem) + 3;
    struct choice *choice = malloc(sizeof *choice + text_size);
    if (!choice)
        return nullptr;
    char *solvers = stpcpy(choice->key_text, key->device) + 1;
    char *problem = stpcpy(solvers, key->solvers) + 1;
    stpcpy(problem, key->problem);
    choice->key = (struct tuning_key){choice->key_text, solvers, problem};
    choice->older = nullptr;
    snprintf(choice->plan, sizeof choice->plan, "%s", plan);
    return choice;
}

/* Returns the link of `list` that points to the choice for `solvers`, or else the last link. */
static struct choice **find_link(struct choice **list, const char *solvers)
{
    while (*list && strcmp((*list)->key.solvers, solvers) != 0)
        list = &(*list)->older;
    return list;
}

/* Frees the choice that `link` points to, if any, and unlinks it. */
static void remove_choice(struct choice **link)
{
    struct choice *choice = *link;
    if (choice)
        *link = choice->older;
    free(choice);
}

/* Adds a choice to the copy in memory. Returns false if memory ran out. */
static bool cache_choice(struct tuning_store *store, const struct tuning_key *key, const char *plan)
{
    struct choice *choice = choice_create(key, plan);
    if (!choice)
        return false;
    pthread_mutex_lock(&store->choices_lock);
    struct choice **node = tsearch(choice, &store->choices, compare_keys);
    if (!node) {
        free(choice);
    } else if (*node != choice) {
        remove_choice(find_link(node, key->solvers));
        choice->older = *node;
        *node = choice;
    }
    pthread_mutex_unlock(&store->choices_lock);
    return node != nullptr;
}

static void uncache_choice(struct tuning_store *store, const struct tuning_key *key)
{
    pthread_mutex_lock(&store->choices_lock);
    struct choice **node = tfind(key, &store->choices, compare_keys);
    if (node && !(*node)->older && *find_link(node, key->solvers)) {
        struct choice *last = *node;
        tdelete(key, &store->choices, compare_keys);
        free(last);
    } else if (node) {
        remove_choice(find_link(node, key->solvers));
    }
    pthread_mutex_unlock(&store->choices_lock);
}

static const char *get_column_text(sqlite3_stmt *row, int column)
{
    const unsigned char *text = sqlite3_column_text(row, column);
    return text ? (const char *)text : "";
}

static struct tuning_key read_row_key(sqlite3_stmt *row)
{
    return (struct tuning_key){get_column_text(row, 0), get_column_text(row, 1),
                               get_column_text(row, 2)};
}

static int execute_sql(sqlite3 *database, const char *sql)
{
    return sqlite3_exec(database, sql, nullptr, nullptr, nullptr);
}

/* Runs the query `sql` for one boolean `result`, and returns an SQLite status. */
static int query_boolean(sqlite3 *database, const char *sql, bool *result)
{
    sqlite3_stmt *query;
    int status = sqlite3_prepare_v2(database, sql, -1, &query, nullptr);
    if (status != SQLITE_OK)
        return status;
    *result = sqlite3_step(query) == SQLITE_ROW && sqlite3_column_int(query, 0);
    return sqlite3_finalize(query);
}

static int create_table_if_empty(sqlite3 *database)
{
    static const char is_empty_sql[] =
        "SELECT count(*) = 0 AND (SELECT * FROM pragma_application_id) "
        "= 0 FROM sqlite_master";
    bool is_empty = false;
    int status = query_boolean(database, is_empty_sql, &is_empty);
    if (status != SQLITE_OK || !is_empty)
        return status;

    /* Another daemon may be starting on the same file, so check again under the write lock. */
    status = execute_sql(database, "BEGIN IMMEDIATE");
    if (status == SQLITE_OK)
        status = query_boolean(database, is_empty_sql, &is_empty);
    if (status == SQLITE_OK && is_empty)
        status = execute_sql(database, CREATE_TABLE_SQL
                             ";PRAGMA application_id = " STRINGIFY(APPLICATION_ID) //
                             ";PRAGMA user_version = " STRINGIFY(FORMAT_VERSION));
    return status == SQLITE_OK ? execute_sql(database, "COMMIT") : status;
}

/* Returns SQLITE_CORRUPT, and sets `reason`, if the file is readable but is not a valid store. */
static int validate_database(sqlite3 *database, const char **reason)
{
    static const struct {
        const char *query, *reason;
    } checks[] = {
        {"SELECT application_id = " STRINGIFY(APPLICATION_ID) " FROM pragma_application_id",
         "it belongs to another program"},
        {"SELECT user_version = " STRINGIFY(FORMAT_VERSION) " FROM pragma_user_version",
         "its format version is not " STRINGIFY(FORMAT_VERSION)},
        {"SELECT group_concat(sql) = '" CREATE_TABLE_SQL
         "' FROM sqlite_master WHERE name NOT LIKE 'sqlite%'",
         "its tables are not those of format version " STRINGIFY(FORMAT_VERSION)},
        {"SELECT integrity_check = 'ok' FROM pragma_integrity_check",
         "it failed SQLite's integrity check"},
    };
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        bool passed = false;
        int status = query_boolean(database, checks[i].query, &passed);
        if (status != SQLITE_OK)
            return status;
        if (!passed) {
            *reason = checks[i].reason;
            return SQLITE_CORRUPT;
        }
    }
    return SQLITE_OK;
}

static int load_choices(struct tuning_store *store)
{
    sqlite3_stmt *rows;
    int status = sqlite3_prepare_v2(store->database,
                                    "SELECT device, solvers, problem, plan FROM (SELECT * FROM "
                                    "choices ORDER BY id DESC LIMIT ?) ORDER BY id",
                                    -1, &rows, nullptr);
    if (status != SQLITE_OK)
        return status;
    sqlite3_bind_int(rows, 1, TUNING_STORE_CAPACITY);
    bool ok = true;
    while (ok && sqlite3_step(rows) == SQLITE_ROW) {
        struct tuning_key key = read_row_key(rows);
        ok = cache_choice(store, &key, get_column_text(rows, 3));
    }
    status = sqlite3_finalize(rows);
    return ok ? status : SQLITE_NOMEM;
}

static void close_database(struct tuning_store *store)
{
    sqlite3_close(store->database);
    store->database = nullptr;
    while (store->choices)
        uncache_choice(store, &(*(struct choice **)store->choices)->key);
}

/* Opens the file at `path` and loads its choices. On failure, sets `cause` and leaves `store`
 * empty. */
static int open_database(struct tuning_store *store, const char *path, const char **cause)
{
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISREG(file.st_mode)) {
        *cause = "it is not a regular file";
        return SQLITE_NOTADB;
    }
    *cause = nullptr;
    int status = sqlite3_open(path, &store->database);
    if (status == SQLITE_OK) {
        sqlite3_busy_timeout(store->database, BUSY_TIMEOUT_MS);
        sqlite3_limit(store->database, SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES);
        status = create_table_if_empty(store->database);
    }
    if (status == SQLITE_OK)
        status = validate_database(store->database, cause);
    if (status == SQLITE_OK)
        status = load_choices(store);
    if (status == SQLITE_OK) {
        sqlite3_db_release_memory(store->database);
        return status;
    }
    if (!*cause)
        *cause = sqlite3_errstr(status);
    close_database(store);
    return status;
}

/* Returns whether the file's content caused `status`, rather than a condition that would also
 * affect a new file, such as a lock or a full disk. */
static bool is_content_error(int status)
{
    return status == SQLITE_NOTADB || status == SQLITE_CORRUPT || status == SQLITE_TOOBIG ||
           status == SQLITE_ERROR;
}

/* Appends `tag` to the name of the database at `path` and of its journals, which SQLite would
 * otherwise replay into the next file of that name. */
static bool rename_database(const char *path, const char *tag)
{
    static const char *const suffixes[] = {"-journal", "-wal", "-shm", ""};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
        char from[PATH_MAX + 16], to[PATH_MAX + 80];
        snprintf(from, sizeof from, "%s%s", path, suffixes[i]);
        snprintf(to, sizeof to, "%s%s%s", path, tag, suffixes[i]);
        if (rename(from, to) != 0 && errno != ENOENT)
            return false;
    }
    return true;
}

static void create_parent_directories(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700); /* Opening the file reports any failure. */
        *slash = '/';
    }
}

static void open_in_directory(struct tuning_store *store, const char *directory,
                              struct error *warning)
{
    /* SQLite would parse a path that starts with "file:" as a URI. */
    char path[PATH_MAX];
    const char *cause = strerror(ENAMETOOLONG);
    int status = SQLITE_CANTOPEN;
    if (snprintf(path, sizeof path, "%s%s/" TUNING_STORE_FILE, directory[0] == '/' ? "" : "./",
                 directory) < (int)sizeof path) {
        create_parent_directories(path);
        status = open_database(store, path, &cause);
    }

    char tag[48];
    snprintf(tag, sizeof tag, ".set-aside-%lld-%d", (long long)time(nullptr), (int)getpid());
    if (is_content_error(status) && rename_database(path, tag)) {
        error_set(warning, CONVD_INVALID_ARGUMENT, "tuning store set aside (%s): %s%s", cause, path,
                  tag);
        status = open_database(store, path, &cause);
    }
    if (status != SQLITE_OK)
        error_set(&store->open_error, CONVD_UNSUPPORTED,
                  "tuned choices cannot be stored; restart convd with a writable --cache-dir "
                  "(%s: %s)",
                  cause, path);
}

struct tuning_store *tuning_store_open(const char *directory, struct error *warning)
{
    warning->code = CONVD_OK;
    struct tuning_store *store = calloc(1, sizeof *store);
    if (!store)
        return nullptr;
    pthread_mutex_init(&store->database_lock, nullptr);
    pthread_mutex_init(&store->choices_lock, nullptr);

    if (directory)
        open_in_directory(store, directory, warning);
    else
        error_set(&store->open_error, CONVD_UNSUPPORTED,
                  "tuned choices cannot be stored; restart convd with --cache-dir");
    if (!store->database)
        *warning = store->open_error;
    return store;
}

void tuning_store_close(struct tuning_store *store)
{
    if (!store)
        return;
    close_database(store);
    pthread_mutex_destroy(&store->database_lock);
    pthread_mutex_destroy(&store->choices_lock);
    free(store);
}

enum convd_error tuning_store_check_open(const struct tuning_store *store, struct error *error)
{
    if (!store->database)
        *error = store->open_error;
    return store->open_error.code;
}

bool tuning_store_is_empty(struct tuning_store *store)
{
    pthread_mutex_lock(&store->choices_lock);
    bool empty = !store->choices;
    pthread_mutex_unlock(&store->choices_lock);
    return empty;
}

bool tuning_store_find(struct tuning_store *store, const struct tuning_key *key, int index,
                       char *plan)
{
    pthread_mutex_lock(&store->choices_lock);
    struct choice **node = tfind(key, &store->choices, compare_keys);
    const struct choice *exact = node ? *find_link(node, key->solvers) : nullptr;
    const struct choice *found = exact && index-- == 0 ? exact : nullptr;
    for (const struct choice *other = node ? *node : nullptr; other && !found; other = other->older)
        if (other != exact && index-- == 0)
            found = other;
    if (found)
        snprintf(plan, PLAN_NAME_SIZE, "%s", found->plan);
    pthread_mutex_unlock(&store->choices_lock);
    return found != nullptr;
}

static int insert_row(sqlite3 *database, const struct tuning_key *key, const char *plan,
                      int64_t time_ns)
{
    sqlite3_stmt *row;
    int status = sqlite3_prepare_v2(database,
                                    "REPLACE INTO choices (device, solvers, problem, plan, "
                                    "time_ns) VALUES (?, ?, ?, ?, ?)",
                                    -1, &row, nullptr);
    if (status != SQLITE_OK)
        return status;
    /* A failed binding leaves a NULL, which the table rejects. */
    sqlite3_bind_text(row, 1, key->device, -1, SQLITE_STATIC);
    sqlite3_bind_text(row, 2, key->solvers, -1, SQLITE_STATIC);
    sqlite3_bind_text(row, 3, key->problem, -1, SQLITE_STATIC);
    sqlite3_bind_text(row, 4, plan, -1, SQLITE_STATIC);
    sqlite3_bind_int64(row, 5, time_ns);
    sqlite3_step(row);
    return sqlite3_finalize(row);
}

/* Deletes the choices beyond TUNING_STORE_CAPACITY. After a failure, the next call deletes them. */
static void evict_oldest(struct tuning_store *store)
{
    sqlite3_stmt *rows;
    if (sqlite3_prepare_v2(store->database,
                           "DELETE FROM choices WHERE id IN (SELECT id FROM choices ORDER BY id "
                           "LIMIT max(0, (SELECT count(*) FROM choices) - ?)) "
                           "RETURNING device, solvers, problem",
                           -1, &rows, nullptr) != SQLITE_OK)
        return;
    sqlite3_bind_int(rows, 1, TUNING_STORE_CAPACITY);
    while (sqlite3_step(rows) == SQLITE_ROW) {
        struct tuning_key key = read_row_key(rows);
        uncache_choice(store, &key);
    }
    sqlite3_finalize(rows);
}

enum convd_error tuning_store_put(struct tuning_store *store, const struct tuning_key *key,
                                  const char *plan, int64_t time_ns, struct error *error)
{
    if (tuning_store_check_open(store, error))
        return error->code;
    pthread_mutex_lock(&store->database_lock);
    int status = insert_row(store->database, key, plan, time_ns);
    if (status == SQLITE_OK) {
        status = cache_choice(store, key, plan) ? SQLITE_OK : SQLITE_NOMEM;
        evict_oldest(store);
    }
    pthread_mutex_unlock(&store->database_lock);
    if (status == SQLITE_OK)
        return CONVD_OK;
    return error_set(error, status == SQLITE_NOMEM ? CONVD_OUT_OF_MEMORY : CONVD_DEVICE_FAILED,
                     "cannot write the tuning store: %s", sqlite3_errstr(status));
}
