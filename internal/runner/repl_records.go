package runner

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// maxRecords bounds the REPLs that are remembered for one identity.
const maxRecords = 256

// replSetup is what later calls to a REPL may leave out.
type replSetup struct {
	Language string   `json:"language"`
	Image    string   `json:"image"`
	Network  string   `json:"network"`
	Packages []string `json:"packages"`
	DepsFile string   `json:"deps_file"`
	// Registry holds the variables that say where the packages come from.
	Registry map[string]string `json:"registry"`
	Memory   int64             `json:"memory"`
}

// replRecord outlives the interpreter and the server, so that the next call can be told what was lost.
type replRecord struct {
	replSetup
	Lost string `json:"lost"`
}

// replRecords keeps a file for each REPL, in a directory for each workspace.
type replRecords struct {
	dir       string
	retention time.Duration
}

func (rr replRecords) read(workspace, name string) (record replRecord) {
	data, err := os.ReadFile(filepath.Join(rr.dir, workspace, name))
	if err == nil && json.Unmarshal(data, &record) != nil { // cut short by a crash
		return replRecord{Lost: restarted}
	}
	return record
}

func (rr replRecords) write(workspace, name string, record replRecord) error {
	dir := filepath.Join(rr.dir, workspace)
	data, err := json.Marshal(record)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return err
	}
	rr.trim(dir)
	return os.WriteFile(filepath.Join(dir, name), data, 0o600)
}

func (rr replRecords) remove(workspace, name string) bool {
	return os.Remove(filepath.Join(rr.dir, workspace, name)) == nil
}

// forget removes what a workspace's ended REPLs were set up with.
func (rr replRecords) forget(workspace string) {
	entries, _ := os.ReadDir(filepath.Join(rr.dir, workspace))
	for _, entry := range entries {
		if rr.read(workspace, entry.Name()).Language != "" {
			rr.remove(workspace, entry.Name())
		}
	}
}

// trim removes a workspace's records that are past the retention or too many, the oldest first.
func (rr replRecords) trim(dir string) {
	entries, _ := os.ReadDir(dir)
	var files []os.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b os.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for i, file := range files {
		if i >= maxRecords || rr.retention > 0 && time.Since(file.ModTime()) > rr.retention {
			_ = os.Remove(filepath.Join(dir, file.Name()))
		}
	}
}

func (rr replRecords) sweep() {
	workspaces, _ := os.ReadDir(rr.dir)
	for _, workspace := range workspaces {
		dir := filepath.Join(rr.dir, workspace.Name())
		rr.trim(dir)
		_ = os.Remove(dir) // if it is empty
	}
}
