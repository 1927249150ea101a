/* A treap whose nodes also hold the bounds of their subtrees. */
#include "common/interval_tree.h"

#include <stddef.h>

#include <sys/param.h>

/* Hashes the node's address, so that a client cannot unbalance the tree by its choice of keys. */
static uint64_t get_heap_priority(const struct interval *node)
{
    uint64_t hash = (uintptr_t)node * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

static bool is_before(const struct interval *a, const struct interval *b)
{
    if (a->begin != b->begin)
        return a->begin < b->begin;
    return a->sequence != b->sequence ? a->sequence < b->sequence : (uintptr_t)a < (uintptr_t)b;
}

static void include_bounds(struct interval *node, const struct interval *child)
{
    if (!child)
        return;
    node->max_end = MAX(node->max_end, child->max_end);
    node->min_sequence = MIN(node->min_sequence, child->min_sequence);
    node->max_sequence = MAX(node->max_sequence, child->max_sequence);
}

static struct interval *update_bounds(struct interval *node)
{
    node->max_end = node->end;
    node->min_sequence = node->max_sequence = node->sequence;
    include_bounds(node, node->left);
    include_bounds(node, node->right);
    return node;
}

/* Splits the subtree at `root` into the nodes before `key` and those after it, and drops `key`. */
static void split_subtree(struct interval *root, const struct interval *key,
                          struct interval **before, struct interval **after)
{
    if (!root || root == key) {
        *before = root ? root->left : nullptr;
        *after = root ? root->right : nullptr;
    } else if (is_before(root, key)) {
        split_subtree(root->right, key, &root->right, after);
        *before = update_bounds(root);
    } else {
        split_subtree(root->left, key, before, &root->left);
        *after = update_bounds(root);
    }
}

/* Every node of `before` must precede every node of `after`. */
static struct interval *join_subtrees(struct interval *before, struct interval *after)
{
    if (!before || !after)
        return before ? before : after;
    if (get_heap_priority(before) > get_heap_priority(after)) {
        before->right = join_subtrees(before->right, after);
        return update_bounds(before);
    }
    after->left = join_subtrees(before, after->left);
    return update_bounds(after);
}

void interval_tree_insert(struct interval_tree *tree, struct interval *interval)
{
    struct interval *before, *after;
    split_subtree(tree->root, interval, &before, &after);
    interval->tree = tree;
    interval->left = interval->right = nullptr;
    tree->root = join_subtrees(join_subtrees(before, update_bounds(interval)), after);
}

void interval_remove(struct interval *interval)
{
    if (!interval->tree)
        return;
    struct interval *before, *after;
    split_subtree(interval->tree->root, interval, &before, &after);
    interval->tree->root = join_subtrees(before, after);
    interval->tree = nullptr;
}

struct interval *interval_tree_get_first(const struct interval_tree *tree)
{
    struct interval *node = tree->root;
    while (node && node->left)
        node = node->left;
    return node;
}

static struct interval *find_last_match(struct interval *node, const struct interval_query *query)
{
    for (; node; node = node->left) {
        if (node->max_end <= query->begin || node->min_sequence > query->max_sequence ||
            node->max_sequence < query->min_sequence)
            return nullptr;
        if (node->begin >= query->end)
            continue;
        struct interval *match = find_last_match(node->right, query);
        if (match)
            return match;
        if (node->end > query->begin && node->sequence >= query->min_sequence &&
            node->sequence <= query->max_sequence)
            return node;
    }
    return nullptr;
}

struct interval *interval_tree_find_last(const struct interval_tree *tree,
                                         struct interval_query query)
{
    return find_last_match(tree->root, &query);
}
