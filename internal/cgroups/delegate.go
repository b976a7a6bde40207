package cgroups

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	oci "github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// leaf takes the processes of a delegated group: on v2, a group that hands out controllers may hold none.
const leaf = "sandboxd-leaf"

const (
	enableControllers = "+memory +cpu +pids"
	delegationFix     = "fix: run it in a systemd login session, or in a unit with Delegate=yes; in a container, make " + Mountpoint + " writable"
	controllerFix     = `fix: sudo mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\nDelegate=cpu memory pids\n' | ` +
		"sudo tee /etc/systemd/system/user@.service.d/delegate.conf && sudo systemctl daemon-reload, then log in again"
)

func (t *Tree) acquireV2(name string) error {
	home, err := delegated(name)
	if err != nil {
		return err
	}
	have, err := oci.ReadFile(home, "cgroup.controllers")
	if err != nil {
		return err
	}
	for _, controller := range []string{"memory", "cpu", "pids"} {
		if !slices.Contains(strings.Fields(have), controller) {
			return fmt.Errorf("the %s controller is not delegated to %s (%s)", controller, home, controllerFix)
		}
	}
	if err := enable(home); err != nil {
		return fmt.Errorf("%w (%s)", err, delegationFix)
	}
	if err := t.add(home, name); err != nil {
		return err
	}
	return oci.WriteFile(t.Dirs[0].Path, "cgroup.subtree_control", enableControllers)
}

// delegated finds a group that is ours to divide, and asks systemd for one where the present one is shared.
func delegated(name string) (string, error) {
	home, err := ownV2()
	if err != nil {
		return "", err
	}
	if filepath.Base(home) == leaf { // an earlier start moved our parent here
		return filepath.Dir(home), nil
	}
	writable := unix.Access(filepath.Join(home, "cgroup.subtree_control"), unix.W_OK) == nil
	pids, _ := oci.GetPids(home)
	_, unmarked := unix.Getxattr(home, "user.delegate", nil)
	if writable && (len(pids) == 1 || unmarked == nil) {
		return home, nil
	}
	if err := enterScope(name + ".scope"); err == nil {
		return ownV2()
	} else if !writable {
		return "", fmt.Errorf("%s is not delegated to this user, and systemd gave no scope: %w (%s)", home, err, delegationFix)
	}
	return home, nil
}

func ownV2() (string, error) {
	own, err := oci.ParseCgroupFile("/proc/self/cgroup")
	return filepath.Join(Mountpoint, own[""]), err
}

// enable hands the controllers to home's children, first moving its processes aside if the kernel objects.
func enable(home string) (err error) {
	for range 10 { // they may fork while they are moved
		if err = oci.WriteFile(home, "cgroup.subtree_control", enableControllers); !errors.Is(err, unix.EBUSY) {
			return err
		}
		if err := os.MkdirAll(filepath.Join(home, leaf), 0o755); err != nil {
			return err
		}
		pids, _ := oci.GetPids(home)
		for _, pid := range pids {
			// One that has exited is no matter, and one that stays shows in the next round.
			_ = oci.WriteFile(filepath.Join(home, leaf), "cgroup.procs", strconv.Itoa(pid))
		}
	}
	return err
}

// enterScope has systemd move this process to a new delegated scope.
func enterScope(unit string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	conn, err := systemd.NewConnection(func() (*dbus.Conn, error) { return dialBus(ctx) })
	if err != nil {
		return err
	}
	defer conn.Close()

	properties := []systemd.Property{
		systemd.PropDescription("sandboxd"),
		systemd.PropPids(uint32(os.Getpid())),
		{Name: "Delegate", Value: dbus.MakeVariant(true)},
		{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
		// One job's out-of-memory kill must not stop the rest.
		{Name: "OOMPolicy", Value: dbus.MakeVariant("continue")},
	}
	done := make(chan string, 1)
	if _, err = conn.StartTransientUnitContext(ctx, unit, "fail", properties, done); err != nil {
		// Before systemd 253 a scope has no such policy, and is never stopped for that.
		_, err = conn.StartTransientUnitContext(ctx, unit, "fail", properties[:len(properties)-1], done)
	}
	if err != nil {
		return err
	}
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("starting %s: %s", unit, result)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// dialBus names the bus itself: the library would start a new one where it finds none, and an MCP client
// starts us without the session's variables.
func dialBus(ctx context.Context) (*dbus.Conn, error) {
	if os.Geteuid() == 0 {
		return dbus.ConnectSystemBus(dbus.WithContext(ctx))
	}
	return dbus.Connect(fmt.Sprintf("unix:path=/run/user/%d/bus", os.Geteuid()), dbus.WithContext(ctx))
}
