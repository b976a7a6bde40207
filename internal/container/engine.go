// Package container starts sandboxes with libcontainer, and runs commands in them through the agent.
// All of it runs in the supervisor, but for init.go.
//
// A sandbox has its own user, mount, pid, net, ipc, uts and cgroup namespaces, no capabilities, no_new_privs,
// the seccomp filters and a cgroup. It shares the kernel with the host.
package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/seccomp"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// stage is a tmpfs where roots are put together. A sandbox's root must be able to walk to it, which rules out the
// user's home. It covers a directory that every host has and the supervisor never needs, so nothing is left behind.
const stage = "/dev/pts"

// What the stage holds for all sandboxes.
const (
	baseLayer = stage + "/base"
	devices   = stage + "/dev"
	stateDir  = stage + "/state"
)

// File is a file, directory or link to put in a root.
type File struct {
	Path string
	Mode fs.FileMode
	// Data is a file's content, or a link's target.
	Data []byte
}

// Engine starts sandboxes. A process has one.
type Engine struct {
	ids     userns.IDs
	cgroups *cgroups.Tree
	scratch string
	count   atomic.Uint64
}

// NewEngine prepares the supervisor's mount namespace. Every root will have the base files, over its image's.
// Scratch is a directory on disk for what sandboxes write.
func NewEngine(ids userns.IDs, tree *cgroups.Tree, scratch string, base []File) (*Engine, error) {
	go seccomp.Programs(true) //nolint:errcheck // compiles while the first sandbox starts, which sees the error

	// libcontainer hands this to its child, which then starts no threads that it would stop again. Our own runtime has read it.
	if err := os.Setenv("GOMAXPROCS", "1"); err != nil {
		return nil, err
	}
	e := &Engine{ids: ids, cgroups: tree, scratch: scratch}
	if tree.Version() != 2 {
		// libcontainer would join every hierarchy, and slowly. Finding them read-only, it leaves them to us.
		attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
		if err := unix.MountSetattr(unix.AT_FDCWD, cgroups.Mountpoint, unix.AT_RECURSIVE, &attr); err != nil {
			return nil, fmt.Errorf("make %s read-only: %w (sandboxd needs Linux 5.15 or later)", cgroups.Mountpoint, err)
		}
	}
	if err := mount("tmpfs", stage, "tmpfs", unix.MS_NOSUID, "mode=711"); err != nil {
		return nil, err
	}
	mountPoints := []File{{Path: "proc"}, {Path: "dev"}, {Path: "workspace"}, {Path: "tmp"}, {Path: CodeDir}}
	for i := range mountPoints {
		mountPoints[i].Mode = fs.ModeDir | 0o755
	}
	if err := e.writeFiles(baseLayer, append(mountPoints, base...)); err != nil {
		return nil, err
	}
	return e, e.makeDevices()
}

// makeDevices builds the read-only /dev that every sandbox gets with one bind mount.
func (e *Engine) makeDevices() error {
	nodes := []string{"null", "zero", "full", "random", "urandom", "tty"}
	var files []File
	for _, name := range nodes {
		files = append(files, File{Path: name, Mode: 0o666})
	}
	for _, name := range []string{"pts", "shm", "mqueue"} {
		files = append(files, File{Path: name, Mode: fs.ModeDir | 0o755})
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2", "ptmx": "pts/ptmx",
	} {
		files = append(files, File{Path: name, Mode: fs.ModeSymlink, Data: []byte(target)})
	}
	if err := errors.Join(e.writeFiles(devices, files), mount(devices, devices, "", unix.MS_BIND, "")); err != nil {
		return err
	}
	for _, name := range nodes {
		if err := mount("/dev/"+name, filepath.Join(devices, name), "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(unix.AT_FDCWD, devices, unix.AT_RECURSIVE, &attr))
}

// writeFiles makes a tree that belongs to the sandbox's root.
func (e *Engine) writeFiles(root string, files []File) error {
	made := map[string]bool{filepath.Dir(root): true}
	var create func(path string, file File) error
	create = func(path string, file File) (err error) {
		if parent := filepath.Dir(path); !made[parent] {
			if err := create(parent, File{Mode: fs.ModeDir | 0o755}); err != nil {
				return err
			}
		}
		made[path] = true
		uid, gid := e.ids.Owner(0, 0)
		switch file.Mode.Type() {
		case fs.ModeSymlink:
			return errors.Join(os.Symlink(string(file.Data), path), os.Lchown(path, uid, gid))
		case fs.ModeDir:
			return makeDir(path, file.Mode, uid, gid)
		}
		return errors.Join(os.WriteFile(path, file.Data, 0o600), os.Chmod(path, file.Mode), os.Chown(path, uid, gid))
	}
	for _, file := range files {
		if err := create(filepath.Join(root, file.Path), file); err != nil {
			return err
		}
	}
	return nil
}

// makeDir sets the mode apart, as the user's umask may be anything.
func makeDir(path string, mode fs.FileMode, uid, gid int) error {
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	return errors.Join(os.Chmod(path, mode), os.Chown(path, uid, gid))
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}
