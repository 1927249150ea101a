/* Tests the tuning store's persistence, its handling of invalid files, and the format of its keys.
 */
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/shape/job_spec.h"
#include "engine/tuning/problem_key.h"
#include "engine/tuning/store.h"
#include "tests/support/c/assertions.h"

static char root[] = "/tmp/convd-store-XXXXXX", directory[64], path[128];

static void begin_test(const char *name)
{
    static int count;
    set_failure_context("%s", name);
    snprintf(directory, sizeof directory, "%s/%d/cache", root, count++);
    snprintf(path, sizeof path, "%s/" TUNING_STORE_FILE, directory);
}

static struct tuning_store *open_store(void)
{
    struct error warning;
    struct tuning_store *store = tuning_store_open(directory, &warning);
    REQUIRE_OK(warning.code, warning);
    REQUIRE(store && !tuning_store_check_open(store, &warning));
    return store;
}

static void put_choice(struct tuning_store *store, const char *problem, const char *plan)
{
    struct error error;
    struct tuning_key key = {"model", "a,b", problem};
    REQUIRE_OK(tuning_store_put(store, &key, plan, 1, &error), error);
}

static bool has_choice(struct tuning_store *store, const char *problem, const char *plan)
{
    char found[PLAN_NAME_SIZE];
    return tuning_store_find(store, &(struct tuning_key){"model", "a,b", problem}, 0, found) &&
           strcmp(found, plan) == 0;
}

static void make_store(void)
{
    struct tuning_store *store = open_store();
    put_choice(store, "p", "gemm");
    tuning_store_close(store);
}

static void execute_sql(const char *sql)
{
    sqlite3 *database;
    REQUIRE(sqlite3_open(path, &database) == SQLITE_OK);
    REQUIRE(sqlite3_exec(database, sql, nullptr, nullptr, nullptr) == SQLITE_OK);
    sqlite3_close(database);
}

static void overwrite_bytes(long offset, int byte, int count)
{
    FILE *file = fopen(path, "r+b");
    REQUIRE(file && fseek(file, offset, SEEK_SET) == 0);
    while (count--)
        fputc(byte, file);
    fclose(file);
}

static void assert_file_quarantined(const char *cause)
{
    struct error warning;
    struct tuning_store *store = tuning_store_open(directory, &warning);
    REQUIRE(warning.code && strstr(warning.message, "set aside") && strstr(warning.message, cause));
    REQUIRE(!tuning_store_check_open(store, &warning) && tuning_store_is_empty(store));
    put_choice(store, "q", "naive");
    tuning_store_close(store);

    char pattern[PATH_MAX];
    glob_t matches;
    snprintf(pattern, sizeof pattern, "%s.set-aside-*", path);
    REQUIRE(glob(pattern, 0, nullptr, &matches) == 0 && matches.gl_pathc == 1);
    globfree(&matches);
    store = open_store();
    REQUIRE(has_choice(store, "q", "naive"));
    tuning_store_close(store);
}

static void test_choices_persist_after_reopening(void)
{
    begin_test("reopening");
    struct tuning_store *store = open_store();
    put_choice(store, "p", "gemm");
    put_choice(store, "p", "repeat(gemm)");
    for (int pass = 0; pass < 2; pass++) {
        char plan[PLAN_NAME_SIZE];
        REQUIRE(has_choice(store, "p", "repeat(gemm)") && !has_choice(store, "q", "repeat(gemm)"));
        REQUIRE(!tuning_store_find(store, &(struct tuning_key){"other", "a,b", "p"}, 0, plan));
        REQUIRE(!tuning_store_find(store, &(struct tuning_key){"model", "a,b", "p"}, 1, plan));
        tuning_store_close(store);
        store = open_store();
    }
    tuning_store_close(store);
}

static void test_invalid_files_are_quarantined(void)
{
    static const struct {
        const char *sql, *cause;
    } changes[] = {
        {"PRAGMA user_version = 2", "format version"},
        {"PRAGMA application_id = 0", "another program"},
        {"DROP TABLE choices", "tables"},
        {"CREATE TRIGGER t AFTER INSERT ON choices BEGIN DELETE FROM choices; END", "tables"},
        {"UPDATE choices SET plan = zeroblob(100000)", "too big"},
    };
    for (size_t i = 0; i < sizeof changes / sizeof *changes; i++) {
        begin_test(changes[i].sql);
        make_store();
        execute_sql(changes[i].sql);
        assert_file_quarantined(changes[i].cause);
    }

    begin_test("not SQLite");
    make_store();
    overwrite_bytes(0, 'x', 100);
    assert_file_quarantined("not a database");

    begin_test("a damaged page");
    make_store();
    overwrite_bytes(4096, 0xff, 4096);
    assert_file_quarantined("");

    begin_test("truncated");
    make_store();
    REQUIRE(truncate(path, 5000) == 0);
    assert_file_quarantined("");

    begin_test("a pipe");
    make_store();
    REQUIRE(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    assert_file_quarantined("not a regular file");
}

static void test_unusable_directory_rejects_writes(void)
{
    begin_test("the directory is a file");
    make_store();
    const char *const directories[] = {path, nullptr};
    for (int i = 0; i < 2; i++) {
        struct error warning, error;
        struct tuning_store *store = tuning_store_open(directories[i], &warning);
        REQUIRE(warning.code && strstr(warning.message, "--cache-dir"));
        REQUIRE(tuning_store_put(store, &(struct tuning_key){"m", "a", "p"}, "naive", 1, &error));
        REQUIRE(strcmp(error.message, warning.message) == 0 && tuning_store_is_empty(store));
        tuning_store_close(store);
    }
}

/* Asserts the lookup order. `expected` lists the one-letter plan of each choice. */
static void assert_choices(struct tuning_store *store, const char *solvers, const char *expected)
{
    char plan[PLAN_NAME_SIZE];
    struct tuning_key key = {"model", solvers, "p"};
    int index = 0;
    for (; tuning_store_find(store, &key, index, plan); index++)
        REQUIRE(plan[0] == expected[index]);
    REQUIRE(!expected[index]);
}

static void test_choices_of_other_solver_sets_follow_newest_first(void)
{
    begin_test("solver sets");
    struct tuning_store *store = open_store();
    static const char *const writes[][2] = {{"a", "1"}, {"b", "2"}, {"c", "3"}, {"b", "4"}};
    for (size_t i = 0; i < sizeof writes / sizeof *writes; i++) {
        struct error error;
        struct tuning_key key = {"model", writes[i][0], "p"};
        REQUIRE_OK(tuning_store_put(store, &key, writes[i][1], 1, &error), error);
    }
    for (int pass = 0; pass < 2; pass++) {
        assert_choices(store, "a", "143");
        assert_choices(store, "c", "341");
        assert_choices(store, "d", "431");
        tuning_store_close(store);
        store = open_store();
    }
    tuning_store_close(store);
}

static void test_oldest_choice_is_evicted(void)
{
    begin_test("capacity");
    make_store();
    char sql[256];
    snprintf(sql, sizeof sql,
             "WITH n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < %d) "
             "INSERT INTO choices SELECT NULL, 'model', 'a,b', i, 'gemm', 1 FROM n",
             TUNING_STORE_CAPACITY);
    execute_sql(sql);
    struct tuning_store *store = open_store();
    REQUIRE(has_choice(store, "2", "gemm"));
    put_choice(store, "p", "naive"); /* Tuning again makes it the newest. */
    put_choice(store, "q", "naive");
    for (int pass = 0; pass < 2; pass++) {
        REQUIRE(has_choice(store, "p", "naive") && has_choice(store, "q", "naive"));
        REQUIRE(!has_choice(store, "2", "gemm") && has_choice(store, "3", "gemm"));
        tuning_store_close(store);
        store = open_store();
    }
    tuning_store_close(store);
}

/* A child process writes continuously, and reports each choice after it is stored. */
static void test_stored_choices_survive_sigkill(void)
{
    begin_test("killed while writing");
    int stored_count = 0;
    char problem[16];
    for (int round = 0; round < 20; round++) {
        int pipe_fds[2], reported_count;
        REQUIRE(pipe(pipe_fds) == 0);
        pid_t child = fork();
        REQUIRE(child >= 0);
        for (struct tuning_store *store = child ? nullptr : open_store(); store;) {
            snprintf(problem, sizeof problem, "%d", ++stored_count);
            put_choice(store, problem, "gemm");
            REQUIRE(write(pipe_fds[1], &stored_count, sizeof stored_count) == sizeof stored_count);
        }
        close(pipe_fds[1]);
        REQUIRE(read(pipe_fds[0], &stored_count, sizeof stored_count) == sizeof stored_count);
        usleep(round * 150);
        kill(child, SIGKILL);
        waitpid(child, nullptr, 0);
        while (read(pipe_fds[0], &reported_count, sizeof reported_count) == sizeof reported_count)
            stored_count = reported_count;
        close(pipe_fds[0]);

        struct tuning_store *store = open_store();
        for (int i = (int)max64(1, stored_count - 100); i <= stored_count; i++) {
            snprintf(problem, sizeof problem, "%d", i);
            REQUIRE(has_choice(store, problem, "gemm"));
        }
        tuning_store_close(store);
    }
}

/* Stores on users' disks hold this text, so a change needs a new format version. */
static void test_key_format_is_stable(void)
{
    struct job_spec spec = {
        .operand = {{.dtype = DTYPE_F32, .rank = 5, .shape = {2, 2, 9, 9, 4}},
                    {.dtype = DTYPE_F32, .rank = 4, .shape = {4, 8, 3, 3}}},
        .stride = {1, {2}},
        .pad_before = {2, {0, 1}},
        .pad_after = {2, {0, 1}},
        .groups = 1,
        .layout = LAYOUT_NCHW4,
        .out_layout = LAYOUT_NHWC,
        .activation = {.kind = ACTIVATION_RELU},
        .resident_b = true,
    };
    struct problem problem;
    struct tensor_desc result;
    struct error error;
    char key[PROBLEM_KEY_SIZE];
    REQUIRE_OK(tensor_desc_make_dense(&spec.operand[SLOT_A], "x", &error), error);
    REQUIRE_OK(tensor_desc_make_dense(&spec.operand[SLOT_B], "w", &error), error);
    REQUIRE_OK(problem_from_spec(&spec, &problem, &result, &error), error);
    problem_format_key(&problem, key);
    set_failure_context("%s", key);
    REQUIRE(strcmp(key, "forward a=float32[2:648,8:324:1,1:0,9:36,9:4] "
                        "resident_b=float32[1:0,4:72,8:9,1:0,3:3,3:1] "
                        "out=float32[2:80,4:1,1:0,4:20,5:4] "
                        "stride=1,2,2 dilation=1,1,1 pad=0,0,1") == 0);
}

static int remove_entry(const char *entry, const struct stat *, int, struct FTW *)
{
    return remove(entry);
}

int main(void)
{
    REQUIRE(mkdtemp(root));
    test_choices_persist_after_reopening();
    test_invalid_files_are_quarantined();
    test_unusable_directory_rejects_writes();
    test_choices_of_other_solver_sets_follow_newest_first();
    test_oldest_choice_is_evicted();
    test_stored_choices_survive_sigkill();
    test_key_format_is_stable();
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
