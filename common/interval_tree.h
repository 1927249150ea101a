/* An intrusive interval tree. Insertion and removal take logarithmic time and allocate nothing. */
#ifndef COMMON_INTERVAL_TREE_H
#define COMMON_INTERVAL_TREE_H

#include <stdint.h>

/* A zeroed tree is empty. */
struct interval_tree {
    struct interval *root;
};

/* The half-open range from `begin` to `end`. Intervals are sorted by `begin`, then `sequence`. */
struct interval {
    int64_t begin, end, sequence;
    struct interval_tree *tree; /* NULL unless inserted */

    /* Private to interval_tree.c. */
    struct interval *left, *right;
    int64_t max_end, min_sequence, max_sequence; /* of the subtree */
};

/* Selects intervals that overlap `begin` to `end` and whose sequence is in the inclusive range. */
struct interval_query {
    int64_t begin, end, min_sequence, max_sequence;
};

void interval_tree_insert(struct interval_tree *tree, struct interval *interval);

/* Does nothing if `interval` is in no tree. */
void interval_remove(struct interval *interval);

/* Returns the first interval in sorted order, or NULL if `tree` is empty. */
struct interval *interval_tree_get_first(const struct interval_tree *tree);

/* Returns the last interval in sorted order that matches `query`, or NULL. */
struct interval *interval_tree_find_last(const struct interval_tree *tree,
                                         struct interval_query query);

#endif
