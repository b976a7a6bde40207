package launch

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// Host is what the launcher got for the supervisor.
type Host struct{ got handoff }

// takeOver runs in the supervisor. If its namespaces turn out to be of no use, the launcher reports that,
// so that a command sees every failure to start in the same process.
func takeOver(pipe *os.File) (*Host, error) {
	defer pipe.Close()
	var host Host
	if err := json.NewDecoder(pipe).Decode(&host.got); err != nil {
		return nil, fmt.Errorf("the launcher is gone: %w", err)
	}
	if err := enter(); err != nil {
		_ = json.NewEncoder(pipe).Encode(err.Error())
		os.Exit(1)
	}
	host.got.Cgroups.Inherit()
	return &host, os.Unsetenv(handoffVar)
}

func enter() error {
	// Ubuntu lets a user namespace be made and then denies its capabilities: this mount is the first to show it.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("mount in a user namespace: %w (%s)", err, namespaceFix())
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc in a user namespace: %w (parts of /proc are masked; in a container, start it with "+
			"--security-opt systempaths=unconfined or unmask=ALL; in a unit, drop ProtectKernelTunables= and its like)", err)
	}
	// The kernel names a process after the file it ran, which here is "exe" or a number.
	return os.WriteFile("/proc/self/comm", []byte("sandboxd"), 0)
}

func namespaceFix() string {
	is := func(file, value string) bool {
		text, _ := os.ReadFile("/proc/sys/" + file)
		return string(bytes.TrimSpace(text)) == value
	}
	switch {
	case is("user/max_user_namespaces", "0"):
		return "fix: sudo sysctl -w user.max_user_namespaces=65536"
	case is("kernel/unprivileged_userns_clone", "0"):
		return "fix: sudo sysctl -w kernel.unprivileged_userns_clone=1"
	case is("kernel/apparmor_restrict_unprivileged_userns", "1"):
		return "AppArmor restricts user namespaces; `sandboxd doctor` prints the profile to install"
	}
	return "in a container, start it with --security-opt seccomp=unconfined --security-opt apparmor=unconfined; " +
		"in a unit, drop RestrictNamespaces=; `sandboxd doctor` says more"
}

// IDs returns the sandboxes' ids: the user's subordinate range, or the user's own id if the operator chose that.
func (h *Host) IDs(singleUID bool) (userns.IDs, error) {
	switch {
	case singleUID:
		return h.got.Single, nil
	case h.got.IDsError != "":
		return userns.IDs{}, fmt.Errorf("no subordinate ids: %s; to go without them, set `insecure: [single-uid]`", h.got.IDsError)
	}
	return h.got.IDs, nil
}

// Cgroups returns the tree that the sandboxes' groups go in, or nil if the operator chose to have none.
func (h *Host) Cgroups(noCgroups bool) (*cgroups.Tree, error) {
	switch {
	case noCgroups:
		return nil, nil
	case h.got.CgroupsError != "":
		return nil, fmt.Errorf("no cgroup for limits: %s; to go without limits, set `insecure: [no-cgroups]`", h.got.CgroupsError)
	}
	return h.got.Cgroups, nil
}
