/* Removes the temporary directories of tests. */
#ifndef TESTS_SERVER_DIRECTORIES_H
#define TESTS_SERVER_DIRECTORIES_H

#include <ftw.h>
#include <stdio.h>

#include "tests/support/c/assertions.h"

static inline int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

static inline void remove_directory(const char *path)
{
    REQUIRE(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

#endif
