/* A FUSE file system with the rules for writing that Mountpoint for S3 documents.
 *
 * It serves the folder $BUCKET. A file is opened for writing once, written
 * in order, and enters the bucket on fsync or close. A write out of order aborts it. There is no rename,
 * chmod, link or append. One file can be written at a time, so run it with -s.
 *
 * Environment: ALLOW_CHANGES permits overwriting and deleting. A write past FAIL_AT bytes fails. One that
 * passes STALL_AT bytes is answered only when the file $BUCKET/../resume exists.
 */
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PENDING "../pending"
#define KEY(path) ((path)[1] ? (path) + 1 : ".")
#define CHECKED(call) ((call) < 0 ? -errno : 0)

static char writing[4096]; /* the path that is open for writing, or "" */
static int pending = -1;   /* its upload, until that is completed or aborted */
static off_t written;

static int is_pending(const char *path) { return pending >= 0 && !strcmp(path, writing); }

static int is_past(const char *limit) { return getenv(limit) && written > atol(getenv(limit)); }

static void end_upload(int complete) {
    if (pending < 0) return;
    close(pending);
    pending = -1;
    complete ? rename(PENDING, KEY(writing)) : unlink(PENDING);
}

static void *fs_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->direct_io = 1;
    config->entry_timeout = config->attr_timeout = 0;
    if (chdir(getenv("BUCKET"))) abort();
    return NULL;
}

static int fs_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
    return CHECKED(stat(is_pending(path) ? PENDING : KEY(path), status));
}

static int fs_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    DIR *folder = opendir(KEY(path));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) fill(buffer, entry->d_name, NULL, 0, 0);
    return CHECKED(closedir(folder));
}

static int fs_create(const char *path, mode_t mode, struct fuse_file_info *file) {
    if (pending >= 0) return -EPERM;
    snprintf(writing, sizeof writing, "%s", path);
    written = 0;
    file->fh = 0;
    return CHECKED(pending = open(PENDING, O_WRONLY | O_CREAT | O_TRUNC, 0644));
}

static int fs_open(const char *path, struct fuse_file_info *file) {
    if ((file->flags & O_ACCMODE) != O_RDONLY)
        return getenv("ALLOW_CHANGES") && file->flags & O_TRUNC ? fs_create(path, 0, file) : -EPERM;
    if (is_pending(path)) return -EPERM;
    int descriptor = open(KEY(path), O_RDONLY);
    file->fh = descriptor;
    return CHECKED(descriptor);
}

static int fs_read(const char *path, char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    return file->fh ? pread(file->fh, data, size, offset) : -EBADF;
}

static int fs_write(const char *path, const char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    if (pending < 0) return -EIO;
    if (offset != written) return end_upload(0), -EINVAL;
    if (is_past("FAIL_AT")) return -EIO;
    written += write(pending, data, size);
    while (is_past("STALL_AT") && access("../resume", F_OK)) usleep(10000);
    return size;
}

static int fs_flush(const char *path, struct fuse_file_info *file) {
    if (!file->fh) end_upload(1);
    return 0;
}

static int fs_fsync(const char *path, int only_data, struct fuse_file_info *file) { return fs_flush(path, file); }

static int fs_release(const char *path, struct fuse_file_info *file) { return file->fh ? close(file->fh) : 0; }

static int fs_unlink(const char *path) {
    if (!getenv("ALLOW_CHANGES") || is_pending(path)) return -EPERM;
    return CHECKED(unlink(KEY(path)));
}

static int fs_mkdir(const char *path, mode_t mode) { return CHECKED(mkdir(KEY(path), mode)); }

static int fs_rmdir(const char *path) { return CHECKED(rmdir(KEY(path))); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = fs_init,   .getattr = fs_getattr, .readdir = fs_readdir, .create = fs_create, .open = fs_open,
        .read = fs_read,   .write = fs_write,     .flush = fs_flush,     .fsync = fs_fsync,   .release = fs_release,
        .unlink = fs_unlink, .mkdir = fs_mkdir,   .rmdir = fs_rmdir,
    };
    return fuse_main(argc, argv, &operations, NULL);
}
