package agent

import (
	"slices"
	"syscall"
)

func (a *agent) start(body []byte, fds []int) {
	c, ok := parseCommand(body)
	if !ok || len(fds) < 3 || a.command != 0 {
		syscall.Exit(1)
	}
	name := c.Args[0]
	err := a.spawn(c, fds)
	if err != nil {
		_, _ = syscall.Write(fds[2], []byte("sandboxd: cannot run "+name+": "+err.Error()+"\n"))
	}
	for _, fd := range fds {
		_ = syscall.Close(fd)
	}
	if err != nil {
		// The exit codes are a shell's.
		a.report.Status = 126 << 8
		if err == syscall.ENOENT {
			a.report.Status = 127 << 8
		}
		a.finish()
	}
}

func (a *agent) spawn(c Command, fds []int) (err error) {
	var path string
	if path, c.Args[0] = lookPath(c.Args[0], c.Env); path == "" {
		return syscall.ENOENT
	}
	// In a session of its own, the command cannot signal us by its process group.
	attr := syscall.ProcAttr{Dir: c.Dir, Env: c.Env, Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, fd := range fds {
		attr.Files = append(attr.Files, uintptr(fd))
	}
	// The command inherits the top score, so that at the memory limit the kernel picks it rather than us.
	_, _ = syscall.Write(a.oomScore, []byte("1000"))
	a.command, err = syscall.ForkExec(path, c.Args, &attr)
	_, _ = syscall.Write(a.oomScore, a.ownScore)
	return err
}

// lookPath returns the file to run and the name that it was found by.
func lookPath(names string, env []string) (path, name string) {
	var search string
	for _, v := range env {
		if len(v) >= 5 && v[:5] == "PATH=" {
			search = v[5:]
		}
	}
	for _, name := range split(names, '|') {
		if slices.Contains([]byte(name), '/') {
			return name, name
		}
		for _, dir := range split(search, ':') {
			var stat syscall.Stat_t
			if path := dir + "/" + name; syscall.Stat(path, &stat) == nil && stat.Mode&syscall.S_IFMT == syscall.S_IFREG && stat.Mode&0o111 != 0 {
				return path, name
			}
		}
	}
	return "", ""
}
