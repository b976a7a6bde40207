package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// CodeDir is where a sandbox that has an identity's workspace finds the code, which must not land among the user's files.
const CodeDir = "/code"

// mountRoot puts the sandbox's root together on the stage.
func (s *Sandbox) mountRoot(spec *Spec) error {
	rootUID, rootGID := s.engine.ids.Owner(0, 0)
	uid, gid := s.engine.ids.Owner(spec.UID, spec.GID)
	work := filepath.Join(s.Scratch, "work")
	s.Upper, s.Code = filepath.Join(s.Scratch, "upper"), filepath.Join(s.Scratch, "code")
	if err := errors.Join(os.Mkdir(s.Scratch, 0o700), os.Mkdir(work, 0o700), makeDir(s.Upper, 0o755, rootUID, rootGID),
		makeDir(s.Code, 0o755, uid, gid), makeDir(s.staged, 0o711, 0, 0), os.Mkdir(s.root(), 0o700)); err != nil {
		return err
	}
	binds := map[string]string{"workspace": spec.Workspace, "tmp": spec.Tmp, CodeDir: s.Code}
	if spec.Workspace == "" {
		s.Tmp = filepath.Join(s.Scratch, "tmp")
		if err := makeDir(s.Tmp, fs.ModeSticky|0o777, rootUID, rootGID); err != nil {
			return err
		}
		binds = map[string]string{"workspace": s.Code, "tmp": s.Tmp}
	}

	lowers := append([]string{baseLayer}, spec.Layers...)
	if len(spec.Files) > 0 {
		own := filepath.Join(s.staged, "files")
		if err := s.engine.writeFiles(own, spec.Files); err != nil {
			return err
		}
		lowers = append([]string{own}, lowers...)
	}
	if err := mountOverlay(s.root(), lowers, s.Upper, work); err != nil {
		return err
	}
	for target, source := range binds {
		// The base layer lies over the image, so each target is our own directory, never a link.
		if err := mount(source, filepath.Join(s.root(), target), "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sandbox) root() string { return filepath.Join(s.staged, "root") }

// mountOverlay mounts lowers, the topmost first. With no upper directory the result is read-only.
func mountOverlay(target string, lowers []string, upper, work string) error {
	// Named by descriptor, a path may hold commas and colons, and stays out of the sandbox's mount table.
	var fds []int
	var openErr error
	defer func() {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
	}()
	name := func(path string) string {
		fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			openErr = &fs.PathError{Op: "open", Path: path, Err: err}
			return ""
		}
		fds = append(fds, fd)
		return fmt.Sprintf("/proc/self/fd/%d", fd)
	}

	names := make([]string, len(lowers))
	for i, path := range lowers {
		names[i] = name(path)
	}
	options := "userxattr,xino=off,lowerdir=" + strings.Join(names, ":")
	if upper != "" {
		// Without volatile, each unmount would sync the host's whole file system.
		options += ",volatile,upperdir=" + name(upper) + ",workdir=" + name(work)
	}
	if openErr != nil {
		return openErr
	}
	if err := unix.Mount("overlay", target, "overlay", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("mount an overlay: %w (the data directory must be on ext4, XFS or Btrfs, not on NFS or another overlay: "+
			"in a container, put it on a volume)", err)
	}
	return nil
}

// Graft shows the named top-level directories of other layers in the running sandbox, read-only, in place of its own.
// That is how a REPL gains packages and keeps its state.
func (s *Sandbox) Graft(layers, dirs []string) (retErr error) {
	if err := mountOverlay(s.root(), layers, "", ""); err != nil {
		return err
	}
	defer func() { retErr = errors.Join(retErr, unix.Unmount(s.root(), unix.MNT_DETACH)) }()
	for _, dir := range dirs {
		if info, err := os.Lstat(filepath.Join(s.root(), dir)); err != nil || !info.IsDir() {
			continue
		}
		tree, err := unix.OpenTree(unix.AT_FDCWD, filepath.Join(s.root(), dir), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err == nil {
			err = s.moveIn(tree, dir)
			_ = unix.Close(tree)
		}
		if err != nil {
			return fmt.Errorf("mount the new %s: %w", dir, err)
		}
	}
	return nil
}

func (s *Sandbox) moveIn(tree int, target string) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", s.Pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // never undone: the thread ends with the goroutine
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
		}
		if err == nil {
			err = unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
		done <- err
	}()
	return <-done
}

// RootWritten reports whether anything was written outside /workspace and /tmp.
// Any such write puts at least a top-level entry in the upper directory.
func (s *Sandbox) RootWritten() bool {
	fd, err := unix.Open(s.Upper, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	var buf [512]byte
	n, err := unix.Getdents(fd, buf[:])
	_, count, _ := unix.ParseDirent(buf[:max(n, 0)], 1, nil)
	return err != nil || count > 0
}
