package seccomp

import (
	"maps"
	"runtime"
	"slices"

	docker "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// maxAllocation is the most that one fallocate may take. With more, a loop of them would fill a disk faster than
// writing can, and than the watchdog looks.
const maxAllocation = 16 << 10

// byName is Docker's list for a container with no capabilities, with our changes.
func byName() []rule {
	actions := map[string]libseccomp.ScmpAction{}
	set := func(action libseccomp.ScmpAction, calls ...string) {
		for _, call := range calls {
			actions[call] = action
		}
	}
	allow, refuse := libseccomp.ActAllow, fail(unix.EPERM)

	for _, group := range docker.DefaultProfile().Syscalls {
		var needs docker.Filter
		if group.Includes != nil {
			needs = *group.Includes
		}
		switch {
		case len(needs.Caps) > 0:
			set(refuse, group.Names...)
		case group.Action == specs.ActAllow && len(group.Args) == 0 && (len(needs.Arches) == 0 || slices.Contains(needs.Arches, runtime.GOARCH)):
			set(allow, group.Names...)
		}
	}

	set(allow, "clone", "socket") // byArgument narrows them
	set(allow, "chroot")          // apk needs it, and only that install has the capability
	delete(actions, "clone3")     // a filter cannot read its flags; ENOSYS makes callers use clone
	delete(actions, "socketcall") // nor the arguments of this

	set(refuse, "ptrace", "process_vm_readv", "process_vm_writev")                // reach into the agent's memory
	set(refuse, "add_key", "request_key", "keyctl")                               // keyrings are shared with the host
	set(refuse, "io_uring_setup", "io_uring_enter", "io_uring_register")          // ring operations bypass this filter
	set(refuse, "userfaultfd", "modify_ldt", "name_to_handle_at")                 // tools of kernel exploits, and little else
	set(refuse, "pivot_root", "swapon", "swapoff", "kexec_load", "fanotify_mark") // the host's business

	rules := make([]rule, 0, len(actions))
	for _, call := range slices.Sorted(maps.Keys(actions)) {
		rules = append(rules, rule{call: call, action: actions[call]})
	}
	// Asking, and the personas that Docker allows: 32-bit and old version numbers.
	for _, persona := range []uint64{0, 0x8, 0x20000, 0x20008, 0xffffffff} {
		rules = append(rules, rule{"personality", allow, []libseccomp.ScmpCondition{compare(0, libseccomp.CompareEqual, persona)}})
	}
	return rules
}

// byArgument refuses some uses of calls that are allowed.
func byArgument() []rule {
	var rules []rule
	refuse := func(errno unix.Errno, call string, when ...libseccomp.ScmpCondition) {
		rules = append(rules, rule{call, fail(errno), when})
	}

	cloneFlags := uint(0)
	if runtime.GOARCH == "s390x" {
		cloneFlags = 1
	}
	for _, flag := range []uint64{unix.CLONE_NEWUSER, unix.CLONE_NEWNS, unix.CLONE_NEWPID, unix.CLONE_NEWNET,
		unix.CLONE_NEWIPC, unix.CLONE_NEWUTS, unix.CLONE_NEWCGROUP} {
		refuse(unix.EPERM, "clone", masked(cloneFlags, flag, flag))
	}

	// Every other family and protocol is a kernel module that a socket could load and exercise.
	for family := range uint64(unix.AF_NETLINK) {
		if family != unix.AF_UNIX && family != unix.AF_INET && family != unix.AF_INET6 {
			refuse(unix.EAFNOSUPPORT, "socket", compare(0, libseccomp.CompareEqual, family))
		}
	}
	refuse(unix.EAFNOSUPPORT, "socket", compare(0, libseccomp.CompareGreater, unix.AF_NETLINK))
	refuse(unix.EPROTONOSUPPORT, "socket", compare(0, libseccomp.CompareEqual, unix.AF_NETLINK), compare(2, libseccomp.CompareNotEqual, unix.NETLINK_ROUTE))
	for _, family := range []uint64{unix.AF_INET, unix.AF_INET6} {
		refuse(unix.EPROTONOSUPPORT, "socket", compare(0, libseccomp.CompareEqual, family), compare(2, libseccomp.CompareGreater, unix.IPPROTO_ICMPV6))
		refuse(unix.ESOCKTNOSUPPORT, "socket", compare(0, libseccomp.CompareEqual, family), masked(1, 4, 4)) // SCTP, DCCP
	}
	refuse(unix.EAFNOSUPPORT, "socketpair", compare(0, libseccomp.CompareNotEqual, unix.AF_UNIX))

	// As on a file system without it: glibc then writes the blocks, at a pace that can be watched.
	refuse(unix.EOPNOTSUPP, "fallocate", masked(1, unix.FALLOC_FL_PUNCH_HOLE, 0), compare(3, libseccomp.CompareGreater, maxAllocation))
	// The ioctls 'X' 36, 40, 42 and 57 allocate too, whatever their size and direction bits.
	for _, number := range []uint64{36, 40, 42, 57} {
		refuse(unix.EOPNOTSUPP, "ioctl", masked(1, 0xffff, 'X'<<8|number))
	}
	return rules
}

// chownIsIgnored is for a root that has no capabilities. Unpacking tools take root for able to give files away,
// and when it is not, they fail or leave modes and times unset. No other user can run there, so owners do not matter.
func chownIsIgnored() (rules []rule) {
	for _, call := range []string{"chown", "fchown", "lchown", "fchownat", "chown32", "fchown32", "lchown32"} {
		rules = append(rules, rule{call: call, action: fail(0)})
	}
	return rules
}

func compare(argument uint, op libseccomp.ScmpCompareOp, value uint64) libseccomp.ScmpCondition {
	return libseccomp.ScmpCondition{Argument: argument, Op: op, Operand1: value}
}

func masked(argument uint, mask, value uint64) libseccomp.ScmpCondition {
	return libseccomp.ScmpCondition{Argument: argument, Op: libseccomp.CompareMaskedEqual, Operand1: mask, Operand2: value}
}
