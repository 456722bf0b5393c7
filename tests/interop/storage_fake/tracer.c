/* tracer FOLDER JOURNAL MARK FIRST LAST PROGRAM [ARGUMENT...]
 *
 * Runs a program, and journals each change that it makes under FOLDER. Changes are let through one
 * at a time, so the journal's order is the kernel's. They are counted from 1, and those from FIRST
 * to LAST fail with EIO. A write elsewhere that holds MARK is journalled as `sent` before it leaves.
 *
 * It uses ptrace because a preloaded library would miss raw system calls, such as veda's renames.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef __x86_64__
#error "the registers and system calls here are those of x86-64"
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NONE (-1)

enum kind { OPEN, MKDIR, WRITE, TRUNCATE, RENAME, UNLINK, SYNC, SYNCFS };
static const char *const NAMES[] = {"create", "mkdir",  "write", "truncate",
                                    "rename", "unlink", "sync",  "syncfs"};

/* Which arguments hold a descriptor, a path, and the flags, offset, length or second path. */
static const struct call {
    unsigned number;
    enum kind kind;
    int fd, path, extra;
} CALLS[] = {
    {SYS_open, OPEN, NONE, 0, 1},           {SYS_openat, OPEN, 0, 1, 2},
    {SYS_mkdir, MKDIR, NONE, 0, NONE},      {SYS_mkdirat, MKDIR, 0, 1, NONE},
    {SYS_write, WRITE, 0, NONE, NONE},      {SYS_writev, WRITE, 0, NONE, NONE},
    {SYS_pwrite64, WRITE, 0, NONE, 3},      {SYS_pwritev, WRITE, 0, NONE, 3},
    {SYS_sendto, WRITE, 0, NONE, NONE},     {SYS_sendfile, WRITE, 0, NONE, NONE},
    {SYS_ftruncate, TRUNCATE, 0, NONE, 1},  {SYS_copy_file_range, WRITE, 2, NONE, NONE},
    {SYS_rename, RENAME, NONE, 0, 1},       {SYS_renameat, RENAME, 0, 1, 3},
    {SYS_renameat2, RENAME, 0, 1, 3},       {SYS_rmdir, UNLINK, NONE, 0, NONE},
    {SYS_unlink, UNLINK, NONE, 0, NONE},    {SYS_unlinkat, UNLINK, 0, 1, NONE},
    {SYS_fsync, SYNC, 0, NONE, NONE},       {SYS_fdatasync, SYNC, 0, NONE, NONE},
    {SYS_syncfs, SYNCFS, 0, NONE, NONE},
};

static const char *folder, *mark;
static FILE *journal;
static long first, last, changes;
static pid_t program;

static _Noreturn void die(const char *what) {
    perror(what);
    exit(125);
}

/* Stops at the calls above. Refuses reflinks, which would fill a file without a write. */
static void filter_calls(void) {
    struct sock_filter code[2 * COUNT(CALLS) + 6], *next = code;
#define EMIT(...) (*next++ = (struct sock_filter)__VA_ARGS__)
    EMIT(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)));
    for (unsigned i = 0; i < COUNT(CALLS); i++) {
        EMIT(BPF_JUMP(BPF_JMP | BPF_JEQ, CALLS[i].number, 0, 1));
        EMIT(BPF_STMT(BPF_RET, SECCOMP_RET_TRACE));
    }
    EMIT(BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ioctl, 0, 3));
    EMIT(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])));
    EMIT(BPF_JUMP(BPF_JMP | BPF_JEQ, FICLONE, 0, 1));
    EMIT(BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EOPNOTSUPP));
    EMIT(BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    struct sock_fprog filter = {COUNT(code), code};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        die("seccomp");
}

static size_t peek(pid_t thread, unsigned long address, void *out, size_t size) {
    struct iovec here = {out, size}, there = {(void *)address, size};
    ssize_t count = process_vm_readv(thread, &here, 1, &there, 1, 0);
    return count < 0 ? 0 : count;
}

static const char *proc(pid_t thread, const char *table, int fd) {
    static char path[64];
    if (fd == AT_FDCWD) snprintf(path, sizeof path, "/proc/%d/cwd", thread);
    else snprintf(path, sizeof path, "/proc/%d/%s/%d", thread, table, fd);
    return path;
}

/* The path of a descriptor, or of the name at `address` within it. */
static void resolve(pid_t thread, int fd, unsigned long address, char out[2 * PATH_MAX]) {
    char name[PATH_MAX] = "";
    if (address) peek(thread, address, name, sizeof name - 1);
    ssize_t length = *name == '/' ? 0 : readlink(proc(thread, "fd", fd), out, PATH_MAX - 1);
    if (length < 0) length = 0;
    if (*name && *name != '/') out[length++] = '/';
    strcpy(out + length, name);
}

static bool is_inside(const char *path) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

static bool holds_mark(pid_t thread, const struct call *call, const unsigned long *arguments) {
    char start[4096];
    struct iovec buffer = {(void *)arguments[1], arguments[2]};
    if (call->number == SYS_writev) peek(thread, arguments[1], &buffer, sizeof buffer);
    size_t size = buffer.iov_len < sizeof start ? buffer.iov_len : sizeof start;
    return memmem(start, peek(thread, (unsigned long)buffer.iov_base, start, size), mark, strlen(mark));
}

/* Read back from the file, which serves for every way of writing. */
static void journal_bytes(pid_t thread, int fd, long offset, long size) {
    if (offset == NONE) {
        FILE *info = fopen(proc(thread, "fdinfo", fd), "r");
        if (!info || fscanf(info, "pos: %ld", &offset) != 1) die("fdinfo");
        fclose(info);
        offset -= size;
    }
    FILE *file = fopen(proc(thread, "fd", fd), "r");
    if (!file || fseek(file, offset, SEEK_SET)) die("reading back");
    fprintf(journal, "\t%ld\t", offset);
    for (int byte; size-- && (byte = getc_unlocked(file)) != EOF;) {
        putc_unlocked("0123456789abcdef"[byte >> 4], journal);
        putc_unlocked("0123456789abcdef"[byte & 15], journal);
    }
    fclose(file);
}

static void intercept(pid_t thread) {
    struct user_regs_struct regs;
    if (ptrace(PTRACE_GETREGS, thread, 0, &regs)) return;
    const unsigned long arguments[] = {regs.rdi, regs.rsi, regs.rdx, regs.r10};
    const struct call *call = CALLS;
    while (call->number != regs.orig_rax)
        if (++call == CALLS + COUNT(CALLS)) return;
    enum kind kind = call->kind;
    int fd = call->fd == NONE ? AT_FDCWD : (int)arguments[call->fd];
    long extra = call->extra == NONE ? NONE : (long)arguments[call->extra];
    if (kind == OPEN && !(extra & (O_CREAT | O_TRUNC))) return;

    char path[2 * PATH_MAX], target[2 * PATH_MAX];
    resolve(thread, fd, call->path == NONE ? 0 : arguments[call->path], path);
    if (!is_inside(path)) {
        if (kind == WRITE && holds_mark(thread, call, arguments)) fputs("sent\t\n", journal);
        return;
    }
    bool exists = !access(path, F_OK);
    if (kind == OPEN && exists && extra & O_TRUNC) kind = TRUNCATE, extra = 0;
    if (kind == OPEN || kind == MKDIR ? exists : kind == UNLINK && !exists) return;
    if (kind == RENAME) resolve(thread, call->fd == NONE ? AT_FDCWD : (int)arguments[2], extra, target);

    if (++changes >= first && changes <= last) {
        fprintf(journal, "failed\t%s\t%s\n", path, NAMES[kind]);
        regs.orig_rax = -1, regs.rax = -EIO;
        ptrace(PTRACE_SETREGS, thread, 0, &regs);
        return;
    }
    int status;
    if (ptrace(PTRACE_SYSCALL, thread, 0, 0) || waitpid(thread, &status, __WALL) < 0) return;
    if (!WIFSTOPPED(status) || ptrace(PTRACE_GETREGS, thread, 0, &regs)) return;
    if ((long)regs.rax < 0) {
        changes--;
        return;
    }
    fprintf(journal, "%s\t%s", NAMES[kind], path);
    if (kind == WRITE) journal_bytes(thread, fd, extra, regs.rax);
    if (kind == TRUNCATE) fprintf(journal, "\t%ld", extra);
    if (kind == RENAME) fprintf(journal, "\t%s", target);
    fputc('\n', journal);
}

static void pass_on(int number) {
    kill(program, number);
}

int main(int count, char **words) {
    if (count < 7) return 2;
    folder = words[1], mark = words[3], first = atol(words[4]), last = atol(words[5]);
    if (!(journal = fopen(words[2], "we"))) die(words[2]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if ((program = fork()) < 0) die("fork");
    if (!program) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0)) die("ptrace");
        raise(SIGSTOP);
        filter_calls();
        execv(words[6], words + 6);
        die(words[6]);
    }
    signal(SIGTERM, pass_on);
    close(STDIN_FILENO), close(STDOUT_FILENO);
    int status;
    waitpid(program, &status, 0);
    long options = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE |
                   PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;
    if (ptrace(PTRACE_SETOPTIONS, program, 0, options)) die("ptrace");
    ptrace(PTRACE_CONT, program, 0, 0);
    for (pid_t thread; (thread = waitpid(-1, &status, __WALL)) > 0;) {
        if (!WIFSTOPPED(status)) {
            if (thread != program) continue;
            return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        }
        int event = status >> 16, number = WSTOPSIG(status);
        if (event == PTRACE_EVENT_SECCOMP) intercept(thread), fflush(journal);
        /* Each new thread starts with a SIGSTOP. */
        ptrace(PTRACE_CONT, thread, 0, event || number == SIGSTOP ? 0L : (long)number);
    }
    die("waitpid");
}
