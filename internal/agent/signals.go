package agent

/*
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

static int wake_fd;

static void on_signal(int number) {
	int saved = errno;
	uint64_t one = 1;
	if (number == SIGCHLD && write(wake_fd, &one, sizeof one) < 0) errno = saved;
}

static void catch_all(int fd) {
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK | SA_RESTART | SA_NOCLDSTOP};
	sigset_t none;
	wake_fd = fd;
	sigfillset(&action.sa_mask);
	for (int number = 1; number < NSIG; number++) sigaction(number, &action, 0);
	// glibc will not touch its own two, which may have reached us ignored.
	long raw[8];
	syscall(SYS_rt_sigaction, SIGUSR1, 0, raw, NSIG / 8);
	for (int number = 32; number <= 33; number++) syscall(SYS_rt_sigaction, number, raw, 0, NSIG / 8);
	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, 0);
}
*/
import "C"

// catchSignals makes every signal do nothing, but for SIGCHLD, which wakes an eventfd.
//
// Go offers no way to do that: ignored signals stay ignored in children, and its own handler
// takes a SIGSEGV that a command queued for a real fault.
func catchSignals(wake int) { C.catch_all(C.int(wake)) }
