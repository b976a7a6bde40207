package runner

import (
	"container/list"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/netns"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// spec is what makes two sandboxes alike. Limits are not part of it: they are set for each command.
type spec struct {
	root      string
	workspace *workspace.Workspace // nil for a one-off
	network   bool
	// ahead is the language whose interpreter is started before the job comes, and plots says that it can show them.
	ahead *language.Language
	plots bool
	role  role
}

type role int

const (
	forJobs role = iota
	forREPL
	forLayer       // runs as root, and its upper directory is kept
	forSystemLayer // the same, with a few capabilities
)

// box is a sandbox with all that belongs to it.
type box struct {
	*container.Sandbox
	spec
	runner *Runner
	root   *root
	held   []*root
	link   *netns.Link
	code   *workspace.Dir
	env    []string // what every command starts from
	// waiting is an interpreter that waits for a request. One that was started ahead has waitingEnv.
	waiting    *container.Process
	waitingEnv []string
	// unwatch ends watchIdle.
	unwatch func()
	// spent means that a later command would notice an earlier one.
	spent bool
	disk  diskWatch

	// For the pool.
	idle   *list.Element
	expiry *time.Timer
	detach func()
	gone   sync.Once
	// priming is held while an idle sandbox's interpreter is started. Whoever takes the sandbox waits for it.
	priming sync.Mutex
}

func (r *Runner) startBox(s spec, root *root) (_ *box, err error) {
	b := &box{spec: s, runner: r, root: root, unwatch: func() {}}
	b.disk.box = b
	defer func() { err = r.explainNoSpace(err) }()
	who, err := r.account(s, root)
	if err != nil {
		return nil, err
	}
	files, err := r.ownFiles(s, who)
	if err != nil {
		return nil, err
	}
	cs := container.Spec{
		Layers: root.dirs(), Files: files, UID: who.Uid, GID: who.Gid, Groups: who.Sgids,
		Privileged: s.role == forSystemLayer, Limits: r.limits(), MaxFileSize: b.diskLimit(),
	}
	if s.workspace != nil {
		cs.Workspace, cs.Tmp = s.workspace.HomePath, s.workspace.TmpPath
	}
	if b.Sandbox, err = r.engine.Start(&cs); err != nil {
		if r.Cgroups.FreePids() < container.StartPids {
			err = refusal{ErrBusy, "no sandbox can start now: " + r.allPidsTaken()}
		}
		return nil, err
	}
	b.hold(root)
	defer func() {
		if err != nil {
			b.destroy()
		}
	}()

	b.env = r.baseEnv(s, root, who, files)
	uid, gid := r.IDs.Owner(who.Uid, who.Gid)
	if b.code, err = workspace.OpenDir(b.Code, uid, gid); err != nil {
		return nil, err
	}
	if s.network {
		b.link, err = netns.Attach(b.Pid, netns.Options{Policy: r.policy, MaxConnections: r.Config.MaxConnections, Install: s.role >= forLayer})
		if err != nil {
			return nil, err
		}
	}
	if s.workspace == nil && s.role == forJobs {
		err = b.code.Mkdir(artifactsDir)
	}
	return b, err
}

// IsNoSpace reports whether a sandbox's start met ENOSPC. The error may have crossed a pipe as text.
func IsNoSpace(err error) bool {
	return err != nil && strings.Contains(strings.ToLower(err.Error()), unix.ENOSPC.Error())
}

// explainNoSpace tells the kernel's limits from a full disk, which has the same errno.
func (r *Runner) explainNoSpace(err error) error {
	if !IsNoSpace(err) {
		return err
	}
	if freeSpace(r.Data.Run) < slack {
		return refusal{unix.ENOSPC, err.Error()}
	}
	return fmt.Errorf("%v: the disk has room, so the kernel is at a limit on cgroups, mounts or namespaces, such as the sysctl user.max_net_namespaces", err)
}

// hold keeps a root's files in the cache for as long as the sandbox lives.
func (b *box) hold(root *root) {
	root.hold()
	b.held = append(b.held, root)
}

// codeDir is where the sandbox sees the code.
func (b *box) codeDir() string {
	if b.workspace != nil {
		return container.CodeDir
	}
	return workspace.MountPoint
}

// diskLimit is where a running command is stopped. An identity may outgrow its quota by half, and is refused afterwards.
func (b *box) diskLimit() int64 {
	c := b.runner.Config
	switch {
	case b.role >= forLayer:
		return c.InstallDiskLimit
	case b.workspace == nil:
		return c.DiskLimit
	case c.QuotaBytes == 0 || c.QuotaBytes > math.MaxInt64/2:
		return math.MaxInt64
	}
	return c.QuotaBytes + c.QuotaBytes/2
}

// reusable reports whether the next command would find the sandbox as new, apart from /workspace and /tmp.
func (b *box) reusable() bool { return !b.spent && b.waiting == nil && !b.RootWritten() }

// destroy may be called twice, and returns to both callers only when it is done.
func (b *box) destroy() {
	b.gone.Do(func() {
		b.priming.Lock()
		defer b.priming.Unlock()
		b.Stop()
		var errs []error
		if b.waiting != nil {
			b.waiting.Close()
		}
		if b.link != nil {
			errs = append(errs, b.link.Close())
		}
		if b.code != nil {
			errs = append(errs, b.code.Close())
		}
		if err := errors.Join(append(errs, b.Destroy())...); err != nil && !errors.Is(err, fs.ErrNotExist) {
			b.runner.Log.Error("cannot remove a sandbox", "error", err)
			b.runner.leak.CompareAndSwap(nil, &err)
		}
		for _, root := range b.held {
			root.release()
		}
		if b.detach != nil {
			b.detach()
		}
	})
}
