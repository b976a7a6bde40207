package container

import (
	"fmt"

	oci "github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/userns"
)

// Hostname is every sandbox's.
const Hostname = "sandbox"

// maxOpenFiles suits servers, and is small enough for programs that close every possible descriptor.
const maxOpenFiles = 16384

func (s *Sandbox) config(spec *Spec) *configs.Config {
	const plain = unix.MS_NOSUID | unix.MS_NODEV
	ids, size := s.engine.ids, int64(userns.Size)
	if ids.Single {
		size = 1
	}
	var kept []string
	if spec.Privileged {
		// apk and apt change owners and users, and apk runs its scripts in a chroot. The agent must end other users' processes.
		kept = []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_SETUID", "CAP_SETGID", "CAP_SYS_CHROOT", "CAP_KILL"}
	}
	// With a path libcontainer moves the process there. Without, it tries a name, is refused, and goes on.
	cgroup := &oci.Cgroup{Path: s.group.Path(), Resources: &oci.Resources{}}
	if cgroup.Path == "" {
		cgroup.Parent, cgroup.Name, cgroup.Rootless = "/", "sandboxd-unused", true // a parent spares it looking ours up
	}
	readOnly := []string{"/proc/sys"}
	masked := []string{"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/keys", "/proc/latency_stats", "/proc/scsi"}
	if ids.Single { // only the host's root may use these, and only then can a sandbox be that
		readOnly = append(readOnly, "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")
		masked = append(masked, "/proc/kcore", "/proc/timer_list")
	}
	return &configs.Config{
		Rootfs:   s.root(),
		Hostname: Hostname,
		Namespaces: configs.Namespaces{
			{Type: configs.NEWUSER}, {Type: configs.NEWNS}, {Type: configs.NEWPID}, {Type: configs.NEWNET},
			{Type: configs.NEWIPC}, {Type: configs.NEWUTS}, {Type: configs.NEWCGROUP},
		},
		UIDMappings:     []configs.IDMap{{HostID: int64(ids.UID), Size: size}},
		GIDMappings:     []configs.IDMap{{HostID: int64(ids.GID), Size: size}},
		Capabilities:    &configs.Capabilities{Bounding: kept, Effective: kept, Permitted: kept}, // nil would drop nothing
		NoNewPrivileges: true,
		NoNewKeyring:    true, // a user may have only 200 keys
		Cgroups:         cgroup,
		RootlessCgroups: cgroup.Rootless,
		Networks:        []*configs.Network{{Type: "loopback"}},
		Sysctl: map[string]string{
			"net.ipv4.ip_unprivileged_port_start": "0",
			"net.ipv4.tcp_max_tw_buckets":         "0", // or a port would still be taken for the next command
		},
		RootPropagation: unix.MS_PRIVATE | unix.MS_REC,
		Mounts: []*configs.Mount{
			{Source: "proc", Destination: "/proc", Device: "proc", Flags: plain | unix.MS_NOEXEC},
			{Source: devices, Destination: "/dev", Device: "bind", Flags: unix.MS_BIND | unix.MS_REC},
			{Source: "devpts", Destination: "/dev/pts", Device: "devpts", Flags: unix.MS_NOSUID | unix.MS_NOEXEC,
				Data: "newinstance,ptmxmode=0666,mode=0620,max=64"},
			// Below the memory limit, or a full one would leave nothing to kill but the agent.
			{Source: "shm", Destination: "/dev/shm", Device: "tmpfs", Flags: plain,
				Data: fmt.Sprintf("mode=1777,size=%d,nr_inodes=8192", spec.Limits.Memory/2)},
			{Source: "mqueue", Destination: "/dev/mqueue", Device: "mqueue", Flags: plain | unix.MS_NOEXEC},
		},
		ReadonlyPaths: readOnly,
		MaskPaths:     masked,
		Rlimits: []configs.Rlimit{
			rlimit(unix.RLIMIT_NOFILE, maxOpenFiles),
			rlimit(unix.RLIMIT_FSIZE, uint64(spec.MaxFileSize)),
			rlimit(unix.RLIMIT_CORE, 1), // unlike 0, this also keeps a dump from the host's crash handler
		},
	}
}

// rlimit stays within our own hard limit, which nobody here can raise.
func rlimit(resource int, value uint64) configs.Rlimit {
	var own unix.Rlimit
	_ = unix.Getrlimit(resource, &own)
	value = min(value, own.Max)
	return configs.Rlimit{Type: resource, Soft: value, Hard: value}
}
