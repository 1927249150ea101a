/* Compares the interval tree with a linear scan, over seeded random operations. */
#include "common/interval_tree.h"
#include "engine/shape/view.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/random.h"

enum { INTERVAL_COUNT = 300, OPERATION_COUNT = 30000, MAX_ADDRESS = 200 };

static struct interval intervals[INTERVAL_COUNT];

static bool is_before(const struct interval *a, const struct interval *b)
{
    return a->begin < b->begin || (a->begin == b->begin && a->sequence < b->sequence);
}

static void check_against_scan(const struct interval_tree *tree, struct interval_query query)
{
    const struct interval *first = nullptr, *last_match = nullptr;
    for (const struct interval *interval = intervals; interval < intervals + INTERVAL_COUNT;
         interval++) {
        if (!interval->tree)
            continue;
        if (!first || is_before(interval, first))
            first = interval;
        bool matches = interval->begin < query.end && interval->end > query.begin &&
                       interval->sequence >= query.min_sequence &&
                       interval->sequence <= query.max_sequence;
        if (matches && (!last_match || is_before(last_match, interval)))
            last_match = interval;
    }
    REQUIRE(interval_tree_get_first(tree) == first);
    REQUIRE(interval_tree_find_last(tree, query) == last_match);
}

static int get_depth(const struct interval *node)
{
    return node ? 1 + (int)max64(get_depth(node->left), get_depth(node->right)) : 0;
}

static void test_sorted_insertion_stays_balanced(void)
{
    static struct interval sorted[1 << 16];
    struct interval_tree tree = {};
    for (int i = 0; i < 1 << 16; i++) {
        sorted[i] = (struct interval){.begin = i, .end = i + 1};
        interval_tree_insert(&tree, &sorted[i]);
    }
    REQUIRE(get_depth(tree.root) < 80);
}

int main(void)
{
    struct random random = {1};
    struct interval_tree tree = {};
    for (int sequence = 0; sequence < OPERATION_COUNT; sequence++) {
        struct interval *interval = &intervals[random_between(&random, 0, INTERVAL_COUNT - 1)];
        int64_t begin = random_between(&random, 0, MAX_ADDRESS);
        int64_t end = begin + random_between(&random, 1, 20);
        int64_t min_sequence = sequence - random_between(&random, 0, 1000);
        check_against_scan(&tree,
                           (struct interval_query){begin, end, min_sequence,
                                                   min_sequence + random_between(&random, 0, 500)});
        if (interval->tree) {
            interval_remove(interval);
        } else {
            *interval = (struct interval){.begin = begin, .end = end, .sequence = sequence};
            interval_tree_insert(&tree, interval);
        }
    }
    test_sorted_insertion_stays_balanced();
}
