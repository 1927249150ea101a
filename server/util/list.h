/* An intrusive circular doubly linked list. A link that is in no list points to itself. */
#ifndef SERVER_UTIL_LIST_H
#define SERVER_UTIL_LIST_H

#include <stddef.h>

struct link {
    struct link *next, *previous;
};

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* Iterates over `list`. The body may remove `item`, but no other member. */
#define LIST_EACH(item, list)                                                                      \
    for (struct link *item = (list)->next, *item##_next = (item)->next; (item) != (list);          \
         (item) = item##_next, item##_next = (item)->next)

static inline void list_init(struct link *link)
{
    link->next = link->previous = link;
}

static inline bool list_is_empty(const struct link *list)
{
    return list->next == list;
}

static inline bool list_is_member(const struct link *link)
{
    return link->next != link;
}

/* Inserts `link` at the end of `list`, or just before `list` if that is a member. */
static inline void list_append(struct link *list, struct link *link)
{
    link->next = list;
    link->previous = list->previous;
    list->previous->next = link;
    list->previous = link;
}

static inline void list_remove(struct link *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

/* Removes and returns the first member, or returns NULL if `list` is empty. */
static inline struct link *list_pop_front(struct link *list)
{
    struct link *first = list->next;
    if (first == list)
        return nullptr;
    list->next = first->next;
    first->next->previous = list;
    list_init(first);
    return first;
}

#endif
