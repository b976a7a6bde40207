package agent

import (
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

func (a *agent) start(body []byte, fds []int) {
	c, ok := parseCommand(body)
	if !ok || len(fds) < 3 || a.command != 0 {
		unix.Exit(1)
	}
	name := c.Args[0]
	err := a.spawn(c, fds)
	if err != nil {
		_, _ = unix.Write(fds[2], []byte("sandboxd: cannot run "+strings.ReplaceAll(name, "|", " or ")+": "+err.Error()+"\n"))
	}
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
	if err != nil {
		// The exit codes are a shell's.
		a.report.Status = 126 << 8
		if err == unix.ENOENT {
			a.report.Status = 127 << 8
		}
		a.finish()
	}
}

func (a *agent) spawn(c Command, fds []int) (err error) {
	var path string
	if path, c.Args[0] = lookPath(c.Args[0], c.Env); path == "" {
		return unix.ENOENT
	}
	// In a session of its own, the command cannot signal us by its process group.
	attr := syscall.ProcAttr{Dir: c.Dir, Env: c.Env, Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, fd := range fds {
		attr.Files = append(attr.Files, uintptr(fd))
	}
	// The command inherits the top score, so that at the memory limit the kernel picks it rather than us.
	_, _ = unix.Write(a.oomScore, []byte("1000"))
	a.command, err = syscall.ForkExec(path, c.Args, &attr)
	_, _ = unix.Write(a.oomScore, a.ownScore)
	return err
}

// lookPath returns the file to run and the name that it was found by.
func lookPath(names string, env []string) (path, name string) {
	var search string
	for _, v := range env {
		if value, ok := strings.CutPrefix(v, "PATH="); ok {
			search = value
		}
	}
	for name := range strings.SplitSeq(names, "|") {
		if strings.Contains(name, "/") {
			return name, name
		}
		for dir := range strings.SplitSeq(search, ":") {
			var stat unix.Stat_t
			if path := dir + "/" + name; unix.Stat(path, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Mode&0o111 != 0 {
				return path, name
			}
		}
	}
	return "", ""
}
