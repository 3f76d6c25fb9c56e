/* What the two scans share. Paths are relative to an open directory, which spares the kernel most of each look-up. */
#pragma once
#include <dirent.h>

#include "reader.h"
#include "text.h"

/* NULL if it cannot be listed. */
DIR *sk_open_directory(int parent, const char *name);

void sk_append(struct sk_records *records, const void *bytes, size_t length);
