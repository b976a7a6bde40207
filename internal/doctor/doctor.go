// Package doctor finds out whether this machine can run sandboxes, by trying, and says how to mend what it lacks.
package doctor

import (
	"context"
	"fmt"
	"io"
	"log/slog"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/datadir"
	"github.com/sandboxd/sandboxd/internal/launch"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// The checks that depend on others.
const (
	checkIDs     = "subordinate ids"
	checkCgroups = "cgroups"
	checkData    = "data directory"
	checkOverlay = "overlay"
	checkSandbox = "sandbox"
	checkNetwork = "install network"
)

// Run prints a line for each check, and reports whether sandboxes can run.
// host and hostErr are what launch.Supervise returned.
func Run(ctx context.Context, w io.Writer, cfg *config.Config, host *launch.Host, hostErr error) bool {
	d := doctor{report: report{w: w}, config: cfg}
	d.kernel()
	if d.namespaces(hostErr) {
		d.supervised(ctx, host)
	} else {
		d.skip("user namespaces", checkIDs, checkCgroups, checkData, checkOverlay, checkSandbox, checkNetwork)
	}
	d.container()
	switch {
	case d.failures > 0:
		fmt.Fprintln(w, "\nSandboxes cannot run. Apply the fixes, then run `sandboxd doctor` again.")
	case d.warnings > 0:
		fmt.Fprintln(w, "\nSandboxes can run, but see the warnings.")
	default:
		fmt.Fprintln(w, "\nSandboxes can run.")
	}
	return d.failures == 0
}

type doctor struct {
	report
	config *config.Config
}

// supervised makes the checks that need the supervisor's namespaces.
func (d *doctor) supervised(ctx context.Context, host *launch.Host) {
	ids, idsErr := host.IDs(d.config.Allows(config.SingleUID))
	d.protection(checkIDs, config.SingleUID, idsErr, fmt.Sprintf("%d ids from %d:%d", userns.Size, ids.HostUID, ids.HostGID))
	tree, treeErr := host.Cgroups(d.config.Allows(config.NoCgroups))
	d.protection(checkCgroups, config.NoCgroups, treeErr, fmt.Sprintf("v%d, with memory, cpu and pids", tree.Version()))
	if idsErr != nil {
		d.skip(checkIDs, checkData, checkOverlay, checkSandbox, checkNetwork)
		return
	}

	data, err := datadir.Open(d.config.DataDir, ids)
	if err != nil {
		d.add(failed, checkData, err.Error())
		d.skip("a data directory", checkOverlay, checkSandbox, checkNetwork)
		return
	}
	defer func() {
		if err := data.Close(); err != nil {
			d.add(warned, "clean-up", err.Error())
		}
	}()
	d.disk(data.Path)
	switch {
	case !d.overlay(data.Run):
		d.skip(checkOverlay, checkSandbox, checkNetwork)
	case treeErr != nil:
		d.skip(checkCgroups, checkSandbox, checkNetwork)
	default:
		d.sandboxes(ctx, ids, tree, data)
	}
}

// protection reports on something that only the operator can go without. Its error holds the fix.
func (d *doctor) protection(check, insecure string, err error, detail string) {
	switch {
	case err != nil:
		d.add(failed, check, err.Error())
	case d.config.Allows(insecure):
		d.add(warned, check, fmt.Sprintf("off, by `insecure: [%s]`: %s", insecure, config.LostWithout(insecure)))
	default:
		d.add(passed, check, detail)
	}
}

func (d *doctor) sandboxes(ctx context.Context, ids userns.IDs, tree *cgroups.Tree, data *datadir.Dir) {
	r, err := runner.New(runner.Options{Config: d.config, IDs: ids, Cgroups: tree, Data: data, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		d.add(failed, checkSandbox, err.Error())
		d.skip("a sandbox", checkNetwork)
		return
	}
	defer func() {
		if err := r.Close(); err != nil {
			d.add(warned, "clean-up", err.Error())
		}
	}()
	if err := r.Probe(ctx, false); err != nil {
		d.add(failed, checkSandbox, err.Error())
		d.fixStart(err, "if the message names no cause, look for a denial by AppArmor, SELinux or seccomp in `sudo dmesg`")
		d.skip("a sandbox", checkNetwork)
		return
	}
	d.add(passed, checkSandbox, "started one")
	d.network(ctx, r)
}

func (d *doctor) network(ctx context.Context, r *runner.Runner) {
	if d.config.InstallNetwork == "none" && d.config.Network == "none" {
		d.add(skipped, checkNetwork, "install_network is none")
		return
	}
	err := r.Probe(ctx, true)
	switch {
	case err == nil:
		d.add(passed, checkNetwork, "attached one to a sandbox")
		return
	case d.config.Network == "none":
		d.add(warned, checkNetwork, "dependencies cannot be installed: "+err.Error())
	default:
		d.add(failed, checkNetwork, err.Error())
	}
	d.fixStart(err, "sudo modprobe -a veth nf_tables nft_nat nft_chain_nat nf_conntrack, and list them in /etc/modules-load.d/sandboxd.conf")
}

// fixStart knows that the kernel reports a limit on namespaces as a full disk.
func (d *doctor) fixStart(err error, otherwise string) {
	if !runner.IsNoSpace(err) {
		d.fix(otherwise)
		return
	}
	d.fix("a limit on namespaces is too low: `sysctl user` lists them, and `sudo sysctl -w user.max_net_namespaces=65536` raises one")
}
