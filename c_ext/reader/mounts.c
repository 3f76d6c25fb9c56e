#include "mounts.h"

#include <stdio.h>
#include <unistd.h>

const char *sk_file_in(cgroup_directory *directory, const char *name) {
    directory->path[directory->length] = '/';
    strcpy(directory->path + directory->length + 1, name);
    return directory->path;
}

static bool place(cgroup_directory *directory, const char *root, text mount, text suffix, text below) {
    text pieces[] = {text_of(root), mount, suffix, below};
    directory->length = 0;
    for (int i = 0; i < 4; i++) {
        if (directory->length + pieces[i].length > SK_LONGEST_DIRECTORY) return false;
        directory->mount_length = directory->length;
        memcpy(directory->path + directory->length, pieces[i].start, pieces[i].length);
        directory->length += pieces[i].length;
    }
    return true;
}

static bool exists(cgroup_directory *directory) { return !access(sk_file_in(directory, "cgroup.procs"), F_OK); }

/* mountinfo writes these four bytes in octal. The result is no longer than `field`. */
static text unescape(text field, char *into) {
    static const char *const escapes[] = {"\\040 ", "\\011\t", "\\012\n", "\\134\\"};
    size_t length = 0;
    for (size_t i = 0; i < field.length; i++) {
        char byte = field.start[i];
        for (int e = 0; e < 4; e++)
            if (field.length - i >= 4 && !memcmp(field.start + i, escapes[e], 4)) {
                byte = escapes[e][4];
                i += 3;
                break;
            }
        into[length++] = byte;
    }
    return text_trim_end((text){into, length}, '/');
}

static bool is_mounted_by(text line, const char *root, const char *controller, text path, cgroup_directory *found) {
    if (line.length > SK_LONGEST_DIRECTORY || text_has(line, '\0')) return false;
    for (int skipped = 0; skipped < 3; skipped++) text_take(&line, ' ');
    text top = text_take(&line, ' '), mount = text_take(&line, ' ');
    while (line.start && !text_is(text_take(&line, ' '), "-")) continue;
    text type = text_take(&line, ' ');
    text_take(&line, ' ');
    text options = text_take(&line, ' ');
    if (!options.start || !text_is(type, found->v2 ? "cgroup2" : "cgroup")) return false;
    if (!found->v2 && !text_lists(options, ',', controller)) return false;

    /* A container mounts only the subtree below `top`. */
    char top_bytes[SK_PATH_BYTES], mount_bytes[SK_PATH_BYTES];
    top = unescape(top, top_bytes);
    if (top.length > path.length || memcmp(top.start, path.start, top.length)) return false;
    text below = {path.start + top.length, path.length - top.length};
    if (below.length && below.start[0] != '/') return false;
    return place(found, root, unescape(mount, mount_bytes), text_of(""), below) && exists(found);
}

bool sk_find_directory(const char *root, text membership, const char *controller, mount_table *mounts,
                       cgroup_directory *found) {
    text path = {NULL, 0}, controllers = text_of("");
    while (membership.start && !controllers.length) {
        text line = text_take(&membership, '\n');
        if (text_has(line, '\0')) continue;
        text_take(&line, ':');
        text listed = text_take(&line, ':');
        if (line.start && (!listed.length || text_lists(listed, ',', controller))) {
            path = line;
            controllers = listed;
        }
    }
    /* ".." means a cgroup outside this cgroup namespace. */
    if (!path.length || path.start[0] != '/' || text_lists(path, '/', "..")) return false;
    path = text_trim_end(path, '/');
    found->v2 = !controllers.length;

    text usual = text_of(found->v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/");
    if (place(found, root, usual, controllers, path) && exists(found)) return true;
    if (!mounts->lines.start) {
        char file[SK_PATH_BYTES];
        snprintf(file, sizeof file, "%s/proc/self/mountinfo", root);
        mounts->lines = sk_read_file(file, &mounts->storage);
    }
    for (text lines = mounts->lines; lines.start;)
        if (is_mounted_by(text_take(&lines, '\n'), root, controller, path, found)) return true;
    /* Some sandboxes show the host's path but mount their own cgroup; walking up still reaches its limits. */
    return place(found, root, usual, controllers, path);
}
